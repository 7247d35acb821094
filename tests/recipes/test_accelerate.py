import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import seqloom as sl
from tests.recipes.processes import on_ranks
from tests.recipes.training import (
    LEARNING_RATE,
    assert_same,
    plainly_trained,
    tiny_loader,
    tiny_model,
    tiny_store,
    weights,
)


def train(folder, resume=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader, model = tiny_loader("gpt2", accumulate=2), tiny_model("gpt2")
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder / str(resume))
    step = 0
    while loader.epoch < 2:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss * batch.loss_weight * loader.accumulate)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(folder / str(step := step + 1))
    accelerator.wait_for_everyone()
    return weights(model), step


def train_and_resume(folder):
    unbroken, steps = train(folder)
    return [unbroken, *(train(folder, step)[0] for step in range(1, steps))]


@pytest.mark.parametrize("world_size", [1, 2])
def test_accelerate_trains_on_the_token_mean_and_resumes_from_any_step(tmp_path, world_size):
    expected = plainly_trained("gpt2", 2, step_size=2 * world_size)
    for runs in on_ranks(world_size, train_and_resume, tmp_path):
        assert len(runs) >= 4
        assert_same(runs, [expected] * len(runs))


def prepare_dataloaders():
    accelerator, dataset = Accelerator(cpu=True), sl.Dataset(tiny_store(), sl.Causal("ids"))
    rows = {"lengths": [1] * len(dataset), "batch_size": 2}
    sharded = sl.BatchSampler(**rows, rank=accelerator.process_index, world_size=2)
    loaded = sl.BatchSampler(**rows)
    loaded.load_state_dict(loaded.state_dict() | {"epoch": 3})
    messages = []
    for options in (
        {"batch_sampler": sharded},
        {"batch_sampler": dataset.batch_sampler(batch_size=2)},
        {"sampler": sharded.flat(), "batch_size": 2},
        {"batch_sampler": loaded},
    ):
        with pytest.raises(sl.SeqloomError) as refusal:
            list(accelerator.prepare(DataLoader(dataset, collate_fn=dataset.collate, **options)))
        messages.append(str(refusal.value))
    return messages


def test_a_second_sharding_and_a_rewound_epoch_are_refused():
    for *twice, rewound in on_ranks(2, prepare_dataloaders):
        assert ["sharding them again" in message for message in twice] == [True] * 3
        assert "loaded state is in epoch 3" in rewound
