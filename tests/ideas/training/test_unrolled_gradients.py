import pytest

from roofcast.ideas.training.unrolled_gradients import Setup, graph_bytes, run
from roofcast.models.graphs.catalogue import load_graph, record_blocks
from roofcast.models.graphs.job import GraphJob

BLOCKS = record_blocks(load_graph("convnet_d4"), GraphJob(4, "fp32", train=True))


def sizes(**changes):
    return run(Setup(gpu="l4", model="convnet_d4", batch=4, images=8, **changes))


def test_a_step_keeps_what_torch_keeps_for_a_second_gradient():
    torch = pytest.importorskip("torch")
    nn, layers, saved = torch.nn, [], {}
    for inputs in (3, 128, 128, 128):
        layers += [nn.Conv2d(inputs, 128, 3, padding=1), nn.GroupNorm(128, 128)]
        layers += [nn.ReLU(inplace=True), nn.AvgPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 16, 1000))
    weights = {each.data_ptr() for each in model.parameters()}

    def note(tensor):
        if tensor.data_ptr() not in weights:
            saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(torch.randn(4, 3, 64, 64, requires_grad=True)).square().sum()
        torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    kept_bytes = sum(each.untyped_storage().nbytes() for each in saved.values())
    assert graph_bytes(BLOCKS) == pytest.approx(kept_bytes, rel=0.05)


def test_with_replay_only_weights_and_images_grow_with_the_steps():
    growth = [
        sizes(steps=2, replays=on)["peak_bytes"] - sizes(steps=1, replays=on)["peak_bytes"]
        for on in (True, False)
    ]
    assert growth[0] == pytest.approx(4 * 2.5e6 + 4 * 4 * 3 * 64**2, rel=0.01)
    assert growth[1] - growth[0] == graph_bytes(BLOCKS)
