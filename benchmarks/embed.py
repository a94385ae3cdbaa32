"""What a user would write without gpuflow: ``embed.py MODEL TEXTS.parquet VECTORS.parquet``."""

import sys

import pyarrow as pa
import torch
from pyarrow import parquet
from sentence_transformers import SentenceTransformer

name, source, results = sys.argv[1:]
torch.backends.cuda.enable_cudnn_sdp(False)
model = SentenceTransformer(name, device="cuda", model_kwargs={"dtype": torch.float16})
vectors = model.encode(parquet.read_table(source)["body"].to_pylist(), batch_size=256).astype("float32")
column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
parquet.write_table(pa.table({"embedding": column}), results)
