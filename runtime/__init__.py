"""What every command needs and no paper describes: devices, threads, messages, errors."""
