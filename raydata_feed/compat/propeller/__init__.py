"""Propeller's inference service: its messages, its server and its clients."""

from raydata_feed.compat.propeller import interface_pb2
from raydata_feed.compat.propeller._clients import InferenceBaseClient, InferenceClient
from raydata_feed.compat.propeller._server import InferenceServer
from raydata_feed.compat.propeller._slots import (
    nparray_list_deserialize,
    nparray_list_serialize,
    numpy_to_slot,
    paddlearray_to_slot,
    slot_to_numpy,
    slot_to_paddlearray,
)

__all__ = [
    "InferenceBaseClient",
    "InferenceClient",
    "InferenceServer",
    "interface_pb2",
    "nparray_list_deserialize",
    "nparray_list_serialize",
    "numpy_to_slot",
    "paddlearray_to_slot",
    "slot_to_numpy",
    "slot_to_paddlearray",
]
