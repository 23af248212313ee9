"""`python -m roicache.pipelines`, which is how `torchrun` starts the command line."""

from .cli import main

if __name__ == "__main__":
    main()
