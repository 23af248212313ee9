"""From files to a cache: dataset readers, backbones and the Dask plan."""
