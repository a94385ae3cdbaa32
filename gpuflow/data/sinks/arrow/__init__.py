"""What Parquet and CSV results need pyarrow for."""
