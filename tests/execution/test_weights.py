"""Who holds which weights, and for how long."""

import gc
import weakref

import pytest
import torch

from regraft.data.batches import Batch
from regraft.execution.activations import Activations
from regraft.execution.head import Logits
from regraft.execution.weights import Loader, load_model
from regraft.model.decoding import complete
from regraft.model.device import container_limits, device_memory
from regraft.surgery.blueprint import open_model
from regraft.surgery.parts import deduplicated
from tests.families import FAMILIES, save_tiny_family
from tests.training.cases import HYBRID, ONE_GDN, convert

IDS = torch.arange(3, 43).view(2, 20)


def test_a_student_on_disk_holds_only_its_new_mixer_beside_its_teacher(tiny_llama, tmp_path):
    teacher, student = open_model(tiny_llama), open_model(convert(tiny_llama, ONE_GDN, tmp_path / "student"))
    loader = Loader(teacher)
    ours, theirs = loader.model(deduplicated(student, teacher)), set(loader.model(teacher).parameters())
    own = {name for name, parameter in ours.named_parameters() if parameter not in theirs}
    assert own and all(name.startswith("model.decoder.blocks.2.mixer.") for name in own)

    new, shared = (weakref.ref(ours.get_parameter(name)) for name in (min(own), "model.norm.weight"))
    del ours, theirs
    gc.collect()
    assert new() is None and shared() is not None
    loader.release()
    assert shared() is None


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
@torch.no_grad()
def test_streamed_blocks_give_the_model_s_logits_and_are_let_go(family, tmp_path, monkeypatch):
    blueprint = open_model(save_tiny_family(tmp_path, family)).apply(HYBRID)
    expected = load_model(blueprint, dtype=torch.float32)(IDS).logits
    monkeypatch.setenv("REGRAFT_MEMORY", "10kB")
    model = Loader(blueprint, torch.float32).model(blueprint)
    span = Batch(IDS, torch.arange(20).expand(2, 20), IDS, IDS > 0).span()
    hidden = model.model.head_input(Activations.embedded(model, [IDS], [span]).through(model.blocks).hidden[0])
    torch.testing.assert_close(Logits.of(model, hidden.flatten(0, 1), 259)[:], expected.flatten(0, 1))
    assert {parameter.untyped_storage().nbytes() for parameter in model.parameters()} == {4}


@torch.no_grad()
def test_a_streamed_model_decodes(tiny_llama, monkeypatch):
    blueprint = open_model(tiny_llama).apply(HYBRID)
    expected = complete(load_model(blueprint), IDS.tolist(), 8)
    monkeypatch.setenv("REGRAFT_MEMORY", "10kB")
    assert complete(load_model(blueprint), IDS.tolist(), 8) == expected


def test_logits_are_float32_from_a_bfloat16_head():
    hidden, head = (torch.randn(size, 64, generator=torch.manual_seed(0)).bfloat16() for size in (5, 3000))
    torch.testing.assert_close(Logits(hidden, head)[:], (hidden.double() @ head.double().T).float())


@torch.no_grad()
def test_a_prefill_does_not_copy_the_head_for_each_row(tiny_llama):
    with torch.profiler.profile(record_shapes=True) as profile:
        load_model(tiny_llama, dtype=torch.bfloat16)(IDS, logits_to_keep=1)
    assert not [event for event in profile.events() if [2, 32, 259] in event.input_shapes]


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        ("0::/jobs/a", {"jobs/a/memory.max": "max", "jobs/memory.max": "4000"}, [4000]),
        ("0::/", {"memory.max": "3000"}, [3000]),
        # Within a container, its own group is mounted at the root.
        ("5:cpu:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "2000"}, [2000]),
        ("0::/", {}, []),
    ],
)
def test_a_container_s_limits_are_found(tmp_path, groups, files, limits):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert container_limits(tmp_path) == limits


def test_the_ranks_of_a_machine_divide_its_container_s_memory(monkeypatch):
    monkeypatch.setattr("regraft.model.device.container_limits", lambda: [6000, 9000])
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert device_memory(torch.device("cpu")) == 3000
