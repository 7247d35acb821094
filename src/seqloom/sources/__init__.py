"""Files and tables to blocks of rows."""
