import importlib.util
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from tests.processes import missing, run_python

PROTOS = Path(__file__).parents[2] / "protos"


@pytest.mark.parametrize("name", [path.stem for path in sorted(PROTOS.glob("*.proto"))])
def test_the_generated_code_is_that_of_the_definitions(name, tmp_path):
    options = [f"-Iraydata_feed/formats={PROTOS}", f"--descriptor_set_out={tmp_path / 'set'}"]
    run_python(
        "-m", "grpc_tools.protoc", *options, f"raydata_feed/formats/{name}.proto", cwd=tmp_path
    )
    (defined,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for field in (field for message in defined.message_type for field in message.field):
        field.ClearField("json_name")
    generated = importlib.import_module(f"raydata_feed.formats.{name}_pb2").DESCRIPTOR.serialized_pb
    assert descriptor_pb2.FileDescriptorProto.FromString(generated) == defined


@pytest.mark.parametrize("first", ["paddle", "raydata_feed.recordio"])
def test_paddle_loads_beside_it_and_reads_our_tensors(first):
    if not importlib.util.find_spec("paddle"):
        missing('needs paddlepaddle, from the extra "paddle"')
    code = f"""if True:
        import {first}
        import numpy as np
        from paddle.base import core
        from paddle.base.proto import framework_pb2
        from raydata_feed import recordio
        from raydata_feed.formats.tensor_desc_pb2 import TensorDesc

        ours = TensorDesc(data_type=5, dims=[300, 2]).SerializeToString()
        print(list(framework_pb2.VarType.TensorDesc.FromString(ours).dims))
        record = recordio.encode_tensors([(np.float32([[1], [2], [3]]), [[0, 1, 3]])])
        tensor = core.DenseTensor()
        core.load_dense_tensor_from_memory(tensor, record[4:])
        print(np.array(tensor).tolist(), tensor.lod())
    """
    lines = run_python("-c", code).stdout.splitlines()
    assert lines[-2:] == ["[300, 2]", "[[1.0], [2.0], [3.0]] [[0, 1, 3]]"]
