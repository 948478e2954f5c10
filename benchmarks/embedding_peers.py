"""PyTorch, ONNX Runtime and OpenVINO as embedders of a model that pools by the mean and normalises.

Each gets the same fast tokenizer, and batches that are sorted by length.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks.openvino_peer import NO_TELEMETRY

Batch = dict[str, np.ndarray]
# Gives the last hidden states of each batch.
Run = Callable[[Sequence[Batch]], list[np.ndarray]]
INPUTS = ["input_ids", "attention_mask"]


class Peers:
    def __init__(self, model: str, context: int, threads: int, folder: Path) -> None:
        """`folder` keeps the exported and quantised models."""
        self._name, self._threads, self._folder = model, threads, folder
        given = AutoTokenizer.from_pretrained(model)
        self._tokenizer, self._padding = given.backend_tokenizer, given.pad_token_id
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(context)
        torch.set_num_threads(threads)

    def embed(self, run: Run, size: int, texts: Sequence[str]) -> np.ndarray:
        order, batches = self._batches(texts, size)
        masks = (batch["attention_mask"][:, None].astype(np.float32) for batch in batches)
        sums = np.concatenate([(mask @ hidden)[:, 0] for mask, hidden in zip(masks, run(batches), strict=True)])
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[order.argsort()]

    def _batches(self, texts: Sequence[str], size: int) -> tuple[np.ndarray, list[Batch]]:
        ids = [x.ids for x in self._tokenizer.encode_batch_fast(texts)]
        order, batches = np.argsort([-len(x) for x in ids]), []
        for start in range(0, len(ids), size):
            rows = [ids[number] for number in order[start : start + size]]
            mask = np.arange(len(rows[0])) < np.array(list(map(len, rows)))[:, None]
            padded = np.full(mask.shape, self._padding)
            padded[mask] = np.concatenate(rows)
            batches.append(dict(zip(INPUTS, (padded, mask.astype(np.int64)), strict=True)))
        return order, batches

    def each(self, calibration: Sequence[str]) -> Iterator[tuple[str, str, Run]]:
        """The engine, the type that it multiplies in, and how to run it."""
        yield from (("PyTorch", *x) for x in self._pytorch())
        yield from (("ONNX Runtime", *x) for x in self._onnx_runtime())
        yield from self._openvino(calibration)

    def _pytorch(self) -> Iterator[tuple[str, Run]]:
        @torch.inference_mode()
        def run(model: torch.nn.Module, batches: Sequence[Batch]) -> list[np.ndarray]:
            return [model(*map(torch.from_numpy, x.values()))[0].float().numpy() for x in batches]

        for dtype in "float32", "bfloat16":
            yield dtype, partial(run, _Hidden(self._name, dtype=dtype))
        yield "int8", partial(run, torch.ao.quantization.quantize_dynamic(_Hidden(self._name), {torch.nn.Linear}))

    def _exported(self) -> Path:
        if not (path := self._folder / "model.onnx").exists():
            example = torch.ones(2, 9, dtype=torch.int64), torch.ones(2, 9, dtype=torch.int64).tril(7)
            axes = {name: {0: "texts", 1: "tokens"} for name in [*INPUTS, "hidden"]}
            names = dict(input_names=INPUTS, output_names=["hidden"], dynamic_axes=axes)
            torch.onnx.export(_Hidden(self._name, attn_implementation="eager"), example, path, dynamo=False, **names)
        return path

    def _onnx_runtime(self) -> Iterator[tuple[str, Run]]:
        import onnx
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        def run(session: onnxruntime.InferenceSession, batches: Sequence[Batch]) -> list[np.ndarray]:
            types = {x.name: np.int32 if "int32" in x.type else np.int64 for x in session.get_inputs()}
            return [session.run(None, {name: x[name].astype(types[name]) for name in INPUTS})[0] for x in batches]

        onnxruntime.disable_telemetry_events()
        fused, quantised = self._folder / "fused.onnx", self._folder / "int8.onnx"
        if not quantised.exists():
            config = AutoConfig.from_pretrained(self._name)
            sizes = config.num_attention_heads, config.hidden_size
            optimize_model(str(self._exported()), "bert", *sizes).save_model_to_file(str(fused))
            quantize_dynamic(
                fused, quantised, per_channel=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        for dtype, path in ("float32", fused), ("int8", quantised):
            yield dtype, partial(run, onnxruntime.InferenceSession(path, options))

    def _openvino(self, calibration: Sequence[str]) -> Iterator[tuple[str, str, Run]]:
        os.environ.update(NO_TELEMETRY)
        import nncf
        import openvino

        def run(queue: openvino.AsyncInferQueue, batches: Sequence[Batch]) -> list[np.ndarray]:
            if len(batches) == 1:
                return [queue[0].infer(batches[0], share_inputs=True)[0]]
            results = {}
            queue.set_callback(
                lambda request, number: results.update({number: request.get_output_tensor().data.copy()})
            )
            for number, batch in enumerate(batches):
                queue.start_async(batch, number, share_inputs=True)
            queue.wait_all()
            return [results[number] for number in range(len(batches))]

        core, plain, quantised = openvino.Core(), self._folder / "model.xml", self._folder / "int8.xml"
        if not quantised.exists():
            samples = self._batches(calibration, 2)[1]
            model = openvino.convert_model(
                _Hidden(self._name), example_input=tuple(map(torch.from_numpy, samples[0].values()))
            )
            openvino.save_model(model, plain, compress_to_fp16=False)
            openvino.save_model(
                nncf.quantize(model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER), quantised
            )
        for dtype, path, hint in ("float32", plain, "f32"), ("bfloat16", plain, "bf16"), ("int8", quantised, None):
            for streams in 1, self._threads:
                options = {"INFERENCE_NUM_THREADS": self._threads, "NUM_STREAMS": streams}
                compiled = core.compile_model(
                    path, "CPU", options | ({"INFERENCE_PRECISION_HINT": hint} if hint else {})
                )
                yield f"OpenVINO, streams={streams}", dtype, partial(run, openvino.AsyncInferQueue(compiled, streams))


class _Hidden(torch.nn.Module):
    def __init__(self, name: str, **options: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, **options)
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state,)
