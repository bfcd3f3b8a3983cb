"""Sparing the load. A commit on the hub never changes, so its profile is stored, and its weights wait until needed."""

import ast
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.devices import choose_device
from circuitcheck.engine.loading.hub import explained, fetch_config, own_tokenizer, snapshot_of
from circuitcheck.engine.loading.request import Request
from circuitcheck.engine.model import Model
from circuitcheck.engine.profile import Profile
from circuitcheck.engine.resident import Resident, software
from circuitcheck.engine.store import Store, digest
lazy from circuitcheck.engine.loading.steps import load


def recall_or_load(request: Request, store: Store) -> Model:
    if recalled := _recalled(request, store):
        return recalled
    resident, tokenizer = load(request)
    _remember(request, resident.profile, store)
    return Model(resident.profile, lambda: resident, tokenizer, store)


def _recalled(request: Request, store: Store) -> Model | None:
    if (key := _key(request)) is None or (stored := store.read(key)) is None:
        return None
    profile = TypeAdapter(Profile).validate_python(ast.literal_eval(stored.tobytes().decode()))
    with explained(profile.name):
        fetch_config(profile.name, request.revision)
        if _key(request) != key:  # The branch has moved on.
            return None
        tokenizer = own_tokenizer(profile.name, profile.revision)
    pinned = replace(request, revision=profile.revision, device=profile.device)
    return Model(profile, cache(partial(_loaded_as_recalled, pinned, tokenizer, profile, store)), tokenizer, store)


def _loaded_as_recalled(request: Request, tokenizer: Any, recalled: Profile, store: Store) -> Resident:
    resident, _ = load(replace(request, tokenizer=tokenizer))
    if resident.profile != recalled:
        _remember(request, resident.profile, store)
        raise ModelError(f"{recalled.name} is not as it was when its measurements were stored; load it again")
    return resident


def _remember(request: Request, profile: Profile, store: Store) -> None:
    if key := _key(replace(request, revision=profile.revision)):
        store.write(key, np.frombuffer(repr(asdict(profile)).encode(), np.uint8))


def _key(request: Request) -> str | None:
    """Of all that determines the profile. None unless it is a downloaded commit, with its own tokenizer."""
    if not isinstance(request.given, str) or Path(request.given).is_dir():
        return None
    if request.tokenizer is not None or request.device_map:
        return None
    with explained(request.given):
        if (snapshot := snapshot_of(request.given, request.revision)) is None:
            return None
    stats = {path.name: path.stat() for path in sorted(snapshot.iterdir()) if path.is_file()}
    files = [(name, each.st_size, each.st_mtime_ns) for name, each in stats.items()]
    device = torch.empty(0, device=choose_device(request.device)).device
    gpu = device.type == "cuda" and torch.cuda.get_device_name(device)
    hardware = gpu or sorted(torch.cpu.get_capabilities().items())
    settings = replace(request, revision=snapshot.name, device=str(device))
    return digest("profile", settings, files, hardware, software())
