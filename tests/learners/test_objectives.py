import pytest
import torch

from drillyard.learners.objectives import clipped_loss, episode_mean, value_loss


def test_clipping_stops_the_gradient_only_where_the_ratio_has_moved_with_the_advantage():
    log_ratio = torch.tensor([1.5, 1.5, 0.75, 0.75, 1.25]).log().requires_grad_()
    loss = clipped_loss(log_ratio, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 1]), 0.2, 0.28)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1.28, 1.5, -0.75, 0.8, -1.25])
    assert log_ratio.grad.tolist() == pytest.approx([0, 1.5, -0.75, 0, -1.25])


def test_the_importance_weight_is_capped():
    drift = torch.tensor([1.5, 9.0]).log()
    assert clipped_loss(torch.zeros(2), drift, torch.ones(2), 0.2, 0.2).tolist() == pytest.approx([-1.5, -2])


def test_a_value_gains_nothing_by_moving_past_its_clip():
    value = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    loss = value_loss(value, torch.zeros(3), torch.ones(3), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert value.grad.tolist() == pytest.approx([-0.9, 0, -1.5])


def test_an_episodes_ratio_is_the_mean_over_its_own_targets():
    assert episode_mean(torch.tensor([1.0, 3, 5]), torch.tensor([0, 0, 1])).tolist() == [2, 2, 5]
