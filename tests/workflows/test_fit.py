import copy
import json
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from drillyard import DrillyardError, InputError, fit

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(50, 4, generator=GENERATOR)
Y = X[:, :3].argmax(1)


def small(*middle, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def assert_same(first, second, tolerance=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=tolerance, rtol=0)


def bare(module, optimizer, batches, loss=nn.functional.cross_entropy, epochs=2, clip=None):
    for _ in range(epochs):
        for inputs, target in batches:
            optimizer.zero_grad()
            loss(module(inputs), target).backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
    return module


def test_digits_reach_95_percent_with_the_weights_of_a_bare_loop():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = torch.tensor(images[order] / 16).float(), torch.tensor(labels[order])
    batches = DataLoader(TensorDataset(images[:1400], labels[:1400]), 32, shuffle=True)

    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

    fit(module := network(), batches, optimizer="adam", learning_rate=3e-3, epochs=15)
    assert_same(module, bare(plain := network(), torch.optim.Adam(plain.parameters(), 3e-3), batches, epochs=15))
    assert (module.eval()(images[1400:]).argmax(1) == labels[1400:]).float().mean() >= 0.95


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_optimisers_and_clipping_are_pytorchs(name):
    settings = {"weight_decay": 0.1} | ({"momentum": 0.9} if name in ("SGD", "RMSprop") else {})
    fit(module := small(), (X, Y), optimizer=name, epochs=2, shuffle=False, max_grad_norm=0.1, **settings)
    optimizer = getattr(torch.optim, name)((plain := small()).parameters(), 1e-3, **settings)
    assert_same(module, bare(plain, optimizer, DataLoader(TensorDataset(X, Y), 32), clip=0.1))


@pytest.mark.parametrize(
    ("options", "target", "loss"),
    [
        ({"label_smoothing": 0.2}, Y, nn.CrossEntropyLoss(label_smoothing=0.2)),
        ({}, X[:, :3], nn.MSELoss()),
        ({"loss": "l1"}, X[:, :3], nn.L1Loss()),
        ({"loss": "huber"}, X[:, :3], nn.HuberLoss()),
        ({"loss": "binary"}, X[:, :3] > 0, lambda output, target: nn.BCEWithLogitsLoss()(output, target.float())),
        ({"loss": "kl"}, X[:, :3].softmax(1), lambda o, t: nn.KLDivLoss(reduction="batchmean")(o.log_softmax(1), t)),
        ({"loss": nn.functional.cross_entropy}, Y.where(X[:, 3] > 0, -100), nn.CrossEntropyLoss()),
        ({"loss": nn.CrossEntropyLoss}, Y.float(), lambda output, target: nn.CrossEntropyLoss()(output, target.long())),
        ({"loss": nn.MultiMarginLoss()}, Y, nn.MultiMarginLoss()),
        *(({"loss": own}, Y.where(X[:, 3] > 0, -100), own) for own in [nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]))]),
        *(({"loss": own}, Y, own) for own in [nn.CrossEntropyLoss(reduction="sum")]),
    ],
)
def test_accumulated_batches_give_each_loss_on_one_large_batch(options, target, loss):
    """The last step of an epoch is short, and so is its last batch."""
    sizes = {"batch_size": 8, "accumulation": 4, "epochs": 2, "shuffle": False}
    report = fit(module := small(), (X, target), optimizer="sgd", learning_rate=0.05, **sizes, **options)
    optimizer = torch.optim.SGD((plain := small()).parameters(), 0.05)
    assert_same(module, bare(plain, optimizer, DataLoader(TensorDataset(X, target), 32), loss), 1e-6)
    assert report["steps"] == 4


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "step", "decay": 0.5, "decay_every": 2}, [1, 1, 0.5, 0.5]),
        ({"schedule": "exponential", "decay": 1 / 16}, [1, 0.5, 0.25, 0.125]),
        ({"schedule": "plateau", "decay": 0.5, "decay_every": 1, "eval_every": 1, "min_delta": 9}, [1, 1, 0.5, 0.25]),
        ({"schedule": partial(lr_scheduler.MultiStepLR, milestones=[3])}, [1, 1, 1, 0.1]),
    ],
)
def test_schedules_count_optimiser_steps_and_follow_a_warm_up(options, rates):
    def history(**more):
        report = fit(small(), (X, Y), learning_rate=0.01, batch_size=5, accumulation=2, **options, **more)
        return [100 * line["learning_rate"] for line in report["history"]]

    assert history(steps=4) == pytest.approx(rates, abs=1e-6)
    if options["schedule"] != "plateau":
        assert history(steps=7, warmup=4) == pytest.approx([0.25, 0.5, 0.75, *rates], abs=1e-6)


class Rows(Dataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + self.noise * (random.random() + np.random.randn()), Y[index]


class Flow(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def by_keyword(records):
    return {"input": torch.tensor([row["x"] for row in records]), "labels": torch.tensor([row["y"] for row in records])}


@pytest.mark.parametrize(
    ("data", "collate"),
    [
        ((X.double().numpy(), Y.int().numpy()[:, None]), None),
        ([X, Y], None),
        ((X.tolist(), Y.tolist()), None),
        (Rows(), None),
        (Flow(), None),
        (DataLoader(Rows(), 32), None),
        (list(zip(X, Y, strict=True)), None),
        ([{"x": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)], by_keyword),
    ],
)
def test_every_kind_of_data_trains_alike(data, collate):
    fit(expected := small(), (X, Y), steps=5, shuffle=False)
    fit(module := small(), data, collate=collate, steps=5, shuffle=False)
    assert_same(module, expected)


def test_a_column_of_outputs_is_not_broadcast_against_a_row_of_targets():
    first, second = (fit(small(outputs=1), (X, target), seed=0)["loss"] for target in (X[:, 0], X[:, :1]))
    assert first == second


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(4, 8), nn.LSTM(8, 8, batch_first=True), nn.LazyLinear(4)

    def forward(self, tokens):
        states, last = self.lstm(self.embedding(tokens))
        return self.head(states), last


def test_a_sequence_model_has_its_classes_last_unless_that_is_ambiguous():
    torch.manual_seed(0)
    tokens = torch.randint(4, (64, 6))
    assert fit(Tagger(), (tokens, tokens), validation=(tokens, tokens), learning_rate=0.05)["best"]["accuracy"] > 0.95
    with pytest.raises(InputError, match="could be in dimension 1 or in the last"):
        fit(Tagger(), (tokens[:, :4], tokens[:, :4]))


def test_ones_own_optimiser_comes_back_at_its_rate(tmp_path):
    optimizer = torch.optim.SGD((module := small()).parameters(), 0.1)
    options = {
        "optimizer": optimizer,
        "schedule": "step",
        "decay_every": 1,
        "decay": 0.5,
        "out": tmp_path,
        "resume": True,
    }
    fit(module, (X, Y), epochs=1, **options)
    history = fit(module, (X, Y), epochs=2, **options)["history"]
    assert [line["learning_rate"] for line in history] == pytest.approx([0.1, 0.05, 0.025, 0.0125])
    with pytest.raises(InputError, match="other optimizer"):
        fit(module, (X, Y), **options | {"optimizer": torch.optim.Adam})


def test_a_loss_that_is_not_finite_is_never_taken_for_convergence_or_overflow():
    report = fit(small(), (X, Y), validation=(X * torch.nan, Y), patience=2)
    assert (report["converged"], report["alerts"][0]["kind"]) == (False, "non_finite_validation")
    with pytest.raises(DrillyardError, match="5 steps in a row"):
        fit(small(), (X * torch.nan, Y), precision="float16")


def test_the_modules_own_error_says_what_it_was_given():
    with pytest.raises(ValueError, match=r"fit gave the module \[1, 4\] of torch.float32"):
        fit(small(nn.BatchNorm1d(8)), (X[:33], Y[:33]))


def test_a_module_may_return_its_own_loss():
    class Echo(nn.Linear):
        def forward(self, rows):
            return (super().forward(rows) - rows).square().mean()

    assert fit(Echo(4, 4), (X,), loss="own", learning_rate=0.1, epochs=40)["loss"] < 0.01


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_computes_in_half_and_keeps_float32_weights(precision):
    module, seen = small(), set()
    module[0].register_forward_hook(lambda layer, inputs, output: seen.add(output.dtype))
    report = fit(module, (X, Y), validation=(X, Y), precision=precision, learning_rate=0.05, epochs=20)
    assert (seen, module[0].weight.dtype) == ({getattr(torch, precision)}, torch.float32)
    assert report["best"]["accuracy"] > 0.9


def test_float16_scales_the_loss_so_that_small_gradients_survive():
    def norm(precision):
        faint = lambda output, target: 1e-7 * nn.functional.cross_entropy(output, target)  # noqa: E731
        return fit(small(), (X, Y), loss=faint, precision=precision, steps=1, seed=0)["history"][0]["grad_norm"]

    assert norm("float16") == pytest.approx(norm("float32"), rel=0.05)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, rows):
        return rows.detach() + self.factor * (rows - rows.detach())


@pytest.mark.parametrize(("factor", "kind"), [(1e-9, "vanishing_gradient"), (1e6, "exploding_gradient"), (1, None)])
def test_an_alert_names_the_layer(factor, kind):
    report = fit(small(Scale(factor)), (X, Y))
    assert [(alert["kind"], alert["layer"]) for alert in report["alerts"]][:1] == ([(kind, "0")] if kind else [])
    line = report["history"][-1]
    assert list(line["layer_norms"]) == ["0", "3"]
    assert np.hypot(*line["layer_norms"].values()) == pytest.approx(line["grad_norm"], rel=1e-3)


def test_a_step_that_is_not_finite_is_skipped_and_leaves_no_trace():
    spoiled = X.clone()
    spoiled[45, 0] = torch.nan
    options = {"batch_size": 10, "shuffle": False, "epochs": 6}
    report = fit(module := small(nn.BatchNorm1d(8)), (spoiled, Y), **options)
    fit(expected := small(nn.BatchNorm1d(8)), (X[:40], Y[:40]), **options)
    assert_same(module, expected)
    assert (report["skipped_steps"], report["alerts"][0]["kind"]) == (6, "non_finite_gradient")
    json.dumps(report, allow_nan=False)


def test_several_such_steps_in_a_row_stop_the_run():
    with pytest.raises(DrillyardError, match="gradient of '0' was not finite in 5 steps in a row"):
        fit(module := small(Scale(1), nn.Linear(8, 8)).apply(poison), (X, Y))
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def poison(layer):
    if isinstance(layer, Scale):
        layer.register_full_backward_hook(lambda layer, gradients, _: (gradients[0] * torch.nan,))


def test_it_stops_early_and_ends_on_the_best_weights(tmp_path):
    held = (X, Y.where(X[:, 3] > -0.5, (Y + 1) % 3))
    report = fit(module := small(), (X, Y), validation=held, learning_rate=0.03, epochs=99, patience=3, out=tmp_path)
    losses = {line["step"]: line["validation"]["loss"] for line in report["history"] if "validation" in line}
    assert report["converged"]
    assert report["best"]["step"] == min(losses, key=losses.get) == report["steps"] - 3 * 2
    assert report["best"]["loss"] == pytest.approx(nn.functional.cross_entropy(module(X), held[1]).item())
    assert report["best"]["accuracy"] == pytest.approx((module(X).argmax(1) == held[1]).float().mean().item())
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(module.state_dict()), atol=0, rtol=0)


def test_without_validation_it_converges_on_the_training_loss():
    report = fit(small(), (X, Y), learning_rate=0.05, epochs=999, patience=2, min_delta=0.01)
    assert (report["converged"], report["best"]) == (True, None)
    assert report["loss"] < 0.2


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (lambda: (X, Y), {"schedule": "cosine", "warmup": 3, "batch_size": 8, "accumulation": 2}),
        (lambda: Rows(0.1), {"schedule": "plateau", "min_delta": 9, "batch_size": 8, "eval_every": 2}),
        (lambda: DataLoader(Rows(), 8, True, generator=torch.Generator().manual_seed(1)), {"precision": "float16"}),
        (
            lambda: (X, Y),
            {"optimizer": torch.optim.NAdam, "schedule": partial(lr_scheduler.MultiStepLR, milestones=[9])},
        ),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(data, options, tmp_path):
    def run(module, name, **more):
        return fit(module, data(), validation=Rows(), steps=16, out=tmp_path / name, **options, **more)

    start, calls = small(nn.BatchNorm1d(8), nn.Dropout(0.3)), []
    whole = run(expected := copy.deepcopy(start), "whole", seed=1)

    def interrupt(layer, _):
        calls.extend([None] * layer.training)
        if layer.training and len(calls) == 11:
            signal.raise_signal(signal.SIGINT)

    (stopped := copy.deepcopy(start)).register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        run(stopped, "parts", seed=1)
    resumed = run(module := copy.deepcopy(start), "parts", seed=1, resume=True)
    assert_same(module, expected)
    for key in ("loss", "learning_rate", "validation"):
        assert [line.get(key) for line in resumed["history"]] == [line.get(key) for line in whole["history"]]


def test_a_run_is_neither_overwritten_nor_resumed_with_other_settings(tmp_path):
    fit(small(), (X, Y), epochs=1, out=tmp_path)
    with pytest.raises(InputError, match=r"already holds a run.*resume=True"):
        fit(small(), (X, Y), out=tmp_path)
    with pytest.raises(InputError, match="other learning_rate"):
        fit(small(), (X, Y), out=tmp_path, resume=True, learning_rate=0.5)
    with pytest.raises(InputError, match="other parameters"):
        fit(small(outputs=4), (X, Y), out=tmp_path, resume=True)
    assert fit(small(), (X, Y), epochs=3, out=tmp_path, resume=True)["steps"] == 6


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, Y[:9]), {}, r"shapes \[50, 4\] and \[9\]"),
        ((X[:0], Y[:0]), {}, "is empty"),
        (X, {}, "Give a tuple of tensors"),
        ((X,), {}, "A batch must be"),
        (Flow(), {}, "Give `steps`"),
        ((X, Y.float()), {}, "This loss needs them equal"),
        ((X, Y), {"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ((X, Y), {"optimizer": "lion"}, "'sgd', 'adam'"),
        ((X, Y), {"optimizer": torch.optim.SGD(small().parameters())}, "holds none of the module's"),
        ((X, Y), {"device": "abacus"}, "device 'abacus' cannot be used"),
        ((X, Y), {"tensorboard": True}, "needs a run folder"),
        ((X, Y), {"decay": 0.5}, "is for the step or exponential or plateau schedule"),
        (DataLoader(Rows()), {"batch_size": 4}, "does not reach a DataLoader"),
        ((X, Y), {"momentum": 0.9}, "Momentum is for"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(InputError, match=message):
        fit(small(), data, **options)
