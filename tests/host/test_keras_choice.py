"""`setup --keras`, in an environment that borrows the packages of the tests' own."""

import json

import pytest

from hvdlaunch.errors import UsageError
from hvdlaunch.host.install.keras import check_keras
from tests.support.launching import borrowing_environment

SCRIPT = """
import keras
import tensorflow as tf
from keras.layers import Dense
print(keras.__name__, Dense is tf.keras.layers.Dense, tf.keras.optimizers.legacy.SGD()._name)
"""


def test_jobs_get_the_keras_that_was_chosen(horovod, local):
    python = borrowing_environment(local.folder)
    local.write("job.py", SCRIPT)

    def planned(*options):
        done = local.run("plan", "--json", "--python", python, *options, "job.py")
        return json.loads(done.out)["hosts"][0]["keras"][0]

    failed = local.run("train", "--python", python, "job.py", status=1)
    assert f"`hvdlaunch setup --keras 2 --python {python}`" in failed.err
    local.run("setup", "--cpu", "--python", python, "--keras", "2")
    for command in (["job.py"], ["sh", "-c", "python job.py"]):  # preloaded, and not
        assert local.run("train", "--python", python, *command).lines() == ["tf_keras True SGD"]
    assert "(tf_keras) on localhost" in local.run("plan", "--python", python, "job.py").out
    assert (planned(), planned("-x", "TF_USE_LEGACY_KERAS=0")) == ("2", "3")

    hosts = [{"name": "localhost", "python": str(python)}, {"name": "127.0.0.1"}]
    local.write("two.yaml", json.dumps({"hosts": hosts}))
    refused = local.run("train", "--config", "two.yaml", "job.py", status=69)
    assert "it has Keras 3, unlike localhost (2)" in refused.err

    local.run("setup", "--cpu", "--python", python, "--keras", "3")
    assert planned() == "3"


def test_an_old_tensorflow_has_no_keras_3():
    with pytest.raises(UsageError, match="only Keras 2"):
        check_keras(3, "2.15.1")
