"""LimiX files whose config is in the form that the publisher's current code reads."""

import pytest
import torch
from helpers import CLEARLY, assert_parity, assert_sensitive, gap, table_for
from standins import limix

from hooked_tabular import HookedTabularTransformer
from hooked_tabular.core.config import TASKS
from hooked_tabular.errors import CheckpointError
from hooked_tabular.upstream.verify import reference_for


@pytest.fixture
def current(tiny_path, tmp_path):
    def load(family, task="classification", edit=lambda config: None):
        content = torch.load(tiny_path(family, task))
        content["config"] = limix.in_current_form(content["config"])
        edit(content["config"])
        torch.save(content, tmp_path / "current.ckpt")
        return HookedTabularTransformer.from_pretrained(tmp_path / "current.ckpt", task, "cpu")

    return load


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", ["limix-2m", "limix-16m"])
def test_a_current_file_has_parity_and_does_not_round_labels(current, tiny, family, task):
    model, earlier = current(family, task), tiny(family, task)
    inputs = model.encode(table_for(task, n_context=60))
    assert_parity(model, reference_for(model), inputs)
    assert_sensitive(model, inputs)
    labels = model.embed.embed_labels(inputs)
    assert torch.equal(labels.half().float(), earlier.embed.embed_labels(inputs))
    assert not torch.equal(labels.half().float(), labels)


def test_a_current_file_does_not_clip_outliers(current, tiny):
    model = current("limix-16m")
    inputs = model.encode(table_for("classification", n_context=60))
    inputs.x[0, 3, 0] = 500
    assert_parity(model, reference_for(model), inputs)
    assert gap(model(inputs), tiny("limix-16m")(inputs)) > 10 * CLEARLY


@pytest.mark.parametrize(
    "field",
    [{"arch_version": version} for version in ("1.0", "V1.1", 1.0, "", None)]
    + [{"cls_random_mapping": False}],
    ids=str,
)
def test_a_field_that_the_publisher_reads_outside_its_network_is_accepted(current, field):
    model = current("limix-2m", edit=lambda config: config.update(field))
    assert model.cfg == current("limix-2m").cfg


@pytest.mark.parametrize("version", ["2.0", "v2", 2.0, "10.0"])
def test_a_later_architecture_is_refused_as_such(current, version):
    with pytest.raises(CheckpointError, match="arch_version=.*LimiX-2"):
        current("limix-2m", edit=lambda config: config.update(arch_version=version))


def layer(config):
    return config["model_structure_config"]["layers"][1]


@pytest.mark.parametrize(
    ("family", "switch", "edit"),
    [
        ("limix-16m", "pre_norm", lambda config: layer(config).pop("pre_norm")),
        ("limix-16m", "arch", lambda config: layer(config).update(arch="smf")),
        ("limix-16m", "something_new", lambda config: layer(config).update(something_new=1)),
        ("limix-16m", "cls_random_mapping", lambda config: config.update(cls_random_mapping=True)),
        ("limix-16m", "num_buckets", lambda config: config.update(num_buckets=5000)),
        (
            "limix-2m",
            "log_base",
            lambda c: c["encoder_config_x"]["RBF_config"].update(RBF_log_base=2),
        ),
    ],
)
def test_a_switch_of_the_current_form_is_refused_by_name(current, family, switch, edit):
    with pytest.raises(CheckpointError, match=switch):
        current(family, edit=edit)
