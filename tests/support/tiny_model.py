"""A Granite model with a few random weights, and a stand-in for the hub that serves it."""

import contextlib
import hashlib
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from enfold.models._local._cache import REVISION

TOKENS = [*map(chr, range(33, 127)), "Ġ", "Ċ", "ab", "<|end|>"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
SHAPES = {
    "embed_tokens": (len(TOKENS), 64),
    "norm": (64,),
    "layers.0.input_layernorm": (64,),
    "layers.0.post_attention_layernorm": (64,),
    "layers.0.self_attn.q_proj": (64, 64),
    "layers.0.self_attn.k_proj": (32, 64),
    "layers.0.self_attn.v_proj": (32, 64),
    "layers.0.self_attn.o_proj": (64, 64),
    "layers.0.shared_mlp.input_linear": (128, 64),
    "layers.0.shared_mlp.output_linear": (64, 64),
}


def tiny_files():
    end = len(TOKENS) - 1
    config = {
        "vocab_size": len(TOKENS),
        "max_position_embeddings": 32768,
        "num_hidden_layers": 1,
        "hidden_size": 64,
        "shared_intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        **dict.fromkeys(["attention_multiplier", "embedding_multiplier"], 1),
        **dict.fromkeys(["residual_multiplier", "logits_scaling"], 1),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end),
    }
    tokenizer = {
        "model": {"vocab": {token: id for id, token in enumerate(TOKENS)}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": end, "content": TOKENS[end], "special": True}],
    }
    random, header, data = np.random.default_rng(0), {}, b""
    for name, shape in SHAPES.items():
        bits = (random.standard_normal(shape, np.float32).view(np.uint32) >> 16).astype("<u2")
        span = [len(data), len(data) + bits.nbytes]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
        data += bits.tobytes()
    head = json.dumps(header).encode()
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "chat_template.jinja": TEMPLATE.encode(),
        "model.safetensors": struct.pack("<Q", len(head)) + head + data,
    }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_HEAD(self):
        data = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if data is None else 200)
        self.send_header("x-repo-commit", REVISION)
        self.send_header("etag", hashlib.sha1(data or b"").hexdigest())
        self.send_header("content-length", str(len(data or b"")))
        self.end_headers()
        return data or b""

    def do_GET(self):
        data = self.do_HEAD()
        if self.path.endswith(".safetensors"):
            self.server.downloads += 1
            if self.server.stall:
                self.wfile.write(data[:1000])
                self.server.stalled.set()
                with contextlib.suppress(OSError):
                    self.rfile.read(1)
                self.server.client_left.set()
                return
        self.wfile.write(data)


class Hub(ThreadingHTTPServer):
    """With `stall`, the weights stop midway until the client leaves."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.files = tiny_files()
        self.downloads = 0
        self.stall = False
        self.stalled, self.client_left = threading.Event(), threading.Event()
