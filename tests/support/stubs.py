"""The public API's messages (`pb`) and stubs (`rpc`), generated from proto/ as a user would."""

import importlib
import sys
import tempfile

from grpc_tools import protoc

from support.paths import ROOT


def _generate():
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-I{ROOT}", f"--python_out={folder}", f"--grpc_python_out={folder}"]
        sources = [str(ROOT / "proto" / name) for name in ("longleaf.proto", "sampling.proto")]
        assert protoc.main(["protoc", *flags, *sources]) == 0
        sys.path.insert(0, folder)
        names = ("longleaf_pb2", "longleaf_pb2_grpc", "sampling_pb2")
        modules = [importlib.import_module(f"proto.{name}") for name in names]
        sys.path.remove(folder)
        return modules


pb, rpc, _sampling = _generate()
STOP = _sampling.FINISH_REASON_STOP
LENGTH = _sampling.FINISH_REASON_LENGTH
TOOL_CALLS = _sampling.FINISH_REASON_TOOL_CALLS


def request(prompt=None, **fields):
    """A GenerateRequest for a text or a list of ids, which also asks for the answer's ids.

    Fields of Sampling may be given directly: `request("Hi", temperature=0, max_tokens=4)`.
    """
    names = fields.keys() & _sampling.Sampling.DESCRIPTOR.fields_by_name.keys()
    sampling = {name: fields.pop(name) for name in names}
    if isinstance(prompt, str):
        fields["text"] = prompt
    elif prompt is not None:
        fields["tokens"] = {"ids": prompt}
    return pb.GenerateRequest(**{"sampling": sampling, "return_token_ids": True, **fields})


def join(pieces):
    """The whole answer that a stream's pieces add up to."""
    whole, choices = pb.GenerateResponse(), {}
    for piece in pieces:
        whole.MergeFrom(piece)
        for part in piece.choices:
            choice = choices.setdefault(part.index, pb.Choice())
            text, reasoning = choice.text + part.text, choice.reasoning + part.reasoning
            choice.MergeFrom(part)
            choice.text, choice.reasoning = text, reasoning
    whole.ClearField("choices")
    whole.choices.extend(choices[index] for index in sorted(choices))
    return whole
