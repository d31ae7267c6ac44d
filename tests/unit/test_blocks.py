"""Which modules of a model become blocks."""

import pytest
from torch import nn

from zero3_ckpt._core.blocks import describe_blocks, find_blocks

pytestmark = pytest.mark.core
NO_LIMIT = 10**9


class Parent(nn.Module):
    """A module with a forward, and with the given children."""

    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


class Attention(Parent):
    def __init__(self, width=4):
        super().__init__(**{name: nn.Linear(width, width) for name in ("query", "key", "value", "output")})


def feed_forward(width=4):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Layer(Parent):
    def __init__(self, experts=0, width=4):
        ffns = nn.ModuleList(feed_forward(width) for _ in range(experts)) if experts else feed_forward(width)
        super().__init__(attention=Attention(width), ffns=ffns)


class Tower(Parent):
    def __init__(self, depth, **options):
        super().__init__(embedding=nn.Embedding(3, 4), layers=nn.ModuleList(Layer(**options) for _ in range(depth)))


class ActionExpert(Tower):
    pass


def search(model, most=NO_LIMIT):
    for parameter in model.parameters():
        parameter.ds_numel = parameter.numel()
    return find_blocks(model, most)


def blocks_of(model, most=NO_LIMIT):
    return set(search(model, most)[0])


def all_of(kind, model):
    return {module for module in model.modules() if isinstance(module, kind)}


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


HOLDERS = {
    "attributes": lambda towers: Parent(**towers),
    "list": lambda towers: nn.ModuleList(towers.values()),
    "dict": nn.ModuleDict,
    "sequential": lambda towers: nn.Sequential(*towers.values()),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("depths", [(6, 6), (6, 4), (6, 6, 6)])
def test_towers_are_gathered_layer_by_layer(holder, depths):
    model = HOLDERS[holder]({f"tower{index}": ActionExpert(depth) for index, depth in enumerate(depths)})
    assert blocks_of(model) == all_of(Layer, model)


@pytest.mark.parametrize("depth", [4, 12])
def test_experts_belong_to_their_layer(depth):
    model = Tower(depth, experts=64)
    assert blocks_of(model) == set(model.layers)


def test_a_first_layer_that_differs_keeps_its_experts():
    model = Tower(6, experts=8)
    model.layers[0].position_bias = nn.Embedding(3, 4)
    assert blocks_of(model) == set(model.layers)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_layers_own_projections_are_no_list(depth):
    model = Tower(depth)
    assert blocks_of(model) == set(model.layers)


def test_layers_that_are_attributes_are_a_list():
    model = Parent(**{f"layer{index}": Layer() for index in range(6)})
    assert blocks_of(model) == all_of(Layer, model)


def test_stages_of_growing_width_are_no_blocks():
    model = nn.Sequential(*(nn.Sequential(Layer(width=width), Layer(width=width)) for width in (4, 8, 16, 32)))
    assert blocks_of(model) == all_of(Layer, model)


def test_a_tower_between_layers_is_no_block():
    model = nn.Sequential(*(Layer() for _ in range(6)), Tower(4))
    assert blocks_of(model) == all_of(Layer, model)


@pytest.mark.parametrize("word", ["expert", "layer", "x"])
@pytest.mark.parametrize("build", [lambda: Tower(6, experts=8), lambda: nn.ModuleList([Tower(6), Tower(6)])])
def test_renaming_classes_and_attributes_changes_nothing(build, word):
    model = build()
    before = search(model)
    renamed = {}
    for module in model.modules():
        kind = type(module)
        module.__class__ = renamed.setdefault(kind, type(f"{word.title()}{len(renamed)}", (kind,), {}))
        module._modules = {f"{word}s{index}": child for index, child in enumerate(module._modules.values())}
    assert search(model) == before


def test_a_declaration_tells_two_layers_of_experts_from_two_towers():
    model = Tower(2, experts=16)
    assert blocks_of(model).isdisjoint(model.layers)
    model._no_split_modules = ["Layer"]
    assert blocks_of(model) == set(model.layers)


def test_a_declaration_tells_many_towers_from_layers_of_experts():
    model = nn.ModuleList(Tower(6) for _ in range(5))
    assert blocks_of(model) == set(model)
    model._no_split_modules = {"Layer"}
    assert blocks_of(model) == all_of(Layer, model)


def test_a_declaration_needs_no_list_and_holds_only_inside_its_model():
    declaring, other = Parent(first=Layer(), second=Layer()), Parent(first=Layer(), second=Layer())
    declaring._no_split_modules = ["Layer"]
    model = Parent(declaring=declaring, other=other)
    assert blocks_of(model) & all_of(Layer, model) == {declaring.first, declaring.second}


def test_a_single_declared_tower_is_gathered_layer_by_layer():
    model = Parent(vision=Tower(6))
    model._no_split_modules = ["Tower"]
    assert blocks_of(model) == set(model.vision.layers)


def test_declared_parts_take_a_layers_place_only_if_they_are_most_of_it():
    model = Tower(6)
    model._no_split_modules = ["Attention"]
    assert blocks_of(model) == set(model.layers)
    model._no_split_modules = ["Attention", "Sequential"]
    assert blocks_of(model) == all_of((Attention, nn.Sequential), model)


def test_a_leaf_module_is_one_block_and_is_never_split():
    model = Parent(tower=Tower(6))
    model.tower._z3_leaf = True
    model._no_split_modules = ["Layer"]
    assert blocks_of(model) == {model.tower}
    assert blocks_of(model, most=size_of(model.tower.layers[0])) == set()


def test_a_leaf_module_inside_a_layer_is_part_of_it():
    model = Tower(2)
    for layer in model.layers:
        layer.mixture = Parent(ffns=nn.ModuleList(feed_forward() for _ in range(16)))
        layer.mixture._z3_leaf = True
    assert blocks_of(model) == set(model.layers)


@pytest.mark.parametrize("most", [0, NO_LIMIT])
@pytest.mark.parametrize("declared", [None, ["Layer", "Embedding"]])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.Linear, lambda *shape: nn.Sequential(nn.Embedding(*shape))])
def test_vocabularies_do_not_set_the_size_of_a_block(kind, declared, most):
    model = nn.ModuleList([Tower(6), Tower(6)])
    model._no_split_modules = declared
    for tower in model:
        tower.embedding, tower.positions = kind(1000, 4), kind(3, 4)
    assert search(model, most)[1] == size_of(model[0].layers[0])


@pytest.mark.parametrize("has_head", [False, True])
def test_a_tower_is_no_block_although_its_vocabulary_outweighs_its_layers(has_head):
    model = nn.ModuleList([Tower(6), Tower(6)])
    for tower in model:
        tower.embedding = nn.Embedding(1000, 4)
        tower.head = nn.Linear(4, 1000, bias=False) if has_head else None
    assert blocks_of(model) == all_of(Layer, model)


def test_a_block_that_is_too_large_splits_into_its_children():
    model = Tower(1)
    layer = model.layers[0]
    assert blocks_of(model, most=size_of(layer) - 1) == {layer.attention, layer.ffns}


def test_the_children_of_a_layer_without_a_forward_are_the_blocks():
    model = nn.ModuleList(nn.ModuleList([Attention(), feed_forward()]) for _ in range(6))
    assert blocks_of(model) == all_of((Attention, nn.Sequential), model)


def test_the_log_counts_the_blocks_of_each_class():
    model = nn.Sequential(nn.Linear(4, 4), Layer(), Layer())
    assert describe_blocks(blocks_of(model)) == "2 Layer, 1 Linear"
    assert describe_blocks([]) == "none"
