"""The manual's links lead somewhere, and its commands and examples run."""

import json
import re
import shlex
import sys

import jsonschema
import pytest
import yaml

from hvdlaunch.launcher.cli.main import COMMANDS
from hvdlaunch.launcher.spec.schema import schema
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These take minutes or need an earlier run. Other tests run them, so here they are only parsed.
SLOW = re.compile(r"hvdlaunch (setup|doctor|bench|fetch|runs|report|resume|clean)")
NEEDS_HOROVOD = re.compile(r"hvdlaunch (?!sbatch).*(--auto |DeepSpeech|--cluster|onmt-main)")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def commands():
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    found = (re.search(r"\bhvdlaunch .*?(?= +#|$)", line) for line in lines)
    return sorted(
        {match[0] for match in found if match and "#" not in match.string[: match.start()]}
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    assert page.parent == ROOT or f"docs/{page.name}" in PAGES[0].read_text()


def test_the_readme_names_every_command_or_a_page_does():
    manual = "".join(page.read_text() for page in PAGES)
    assert not [name for name in COMMANDS if not re.search(rf"(hvdlaunch |`){name}\b", manual)]


@pytest.mark.services
@pytest.mark.parametrize("line", commands())
def test_commands(request, line):
    site = request.getfixturevalue("login" if " sbatch " in line else "head")
    words = shlex.split(line.partition(" > ")[0])[1:]
    if SLOW.match(line):
        site.run(words[0], "--help", *words[1:])
        return
    if NEEDS_HOROVOD.search(line):
        request.getfixturevalue("horovod")
    for script in ("train.py", "DeepSpeech.py"):
        site.write(script, "print('ran')")
    site.write("train.csv", "wav_filename,wav_filesize,transcript\n" + "a.wav,1,a\n" * 8)
    site.write("c.yml", "model_dir: run")
    site.write("onmt-main", "#!/bin/sh")
    options = (
        ["--print"] if words[0] == "sbatch" else ["--skip-check", "program"] * (words[0] == "plan")
    )
    done = site.run(words[0], *options, *words[1:])
    assert done.out
    if words[0] == "sbatch":
        site.write("job.sh", done.out)
        site.spawn("sbatch", "--test-only", "--gpus-per-node=1", "job.sh").finish(0)
    elif "onmt-main" in words:
        (said,) = (each for each in done.out.splitlines() if "OpenNMT-tf accumulates" in each)
        assert said in (ROOT / "docs/migration.md").read_text()


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.partition(":")[0][-20:])
def test_specs(local, text):
    jsonschema.validate(yaml.safe_load(text), schema())
    local.write("hvdlaunch.yaml", text)
    assert json.loads(local.run("plan", "--offline", "--json", "-H", "a:1,b:1").out)["size"] == 2


PRELUDE = """
import keras, numpy as np, tensorflow as tf
x, y, loss = np.ones((128, 2), "float32"), np.ones((128, 1), "float32"), "mse"
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
optimizer = keras.optimizers.SGD(0.01)
def train_step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(inputs) - targets) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss
"""


def test_python_examples(head, horovod):
    launching = [block for block in blocks("python") if "hvdlaunch.launch(" in block]
    training = [block for block in blocks("python") if block not in launching]
    head.write("train.py", PRELUDE + "".join(training))
    done = head.spawn(sys.executable, "-c", "".join(launching) + "print(outcome.state)").finish(0)
    assert done.out.endswith("'hello from rank 3']\nsucceeded\n"), str(done)
    assert any(line.startswith("8 ") for line in done.lines(0))
