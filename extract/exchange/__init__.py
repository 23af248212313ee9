"""Region features in the files that other tools read and write: `export` and `import`."""
