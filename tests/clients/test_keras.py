"""Keras finds a layer's output shape by `jax.eval_shape`, with a symbolic batch size."""

import importlib.util

import pytest
from support import run_script

pytestmark = pytest.mark.clients


@pytest.mark.skipif(importlib.util.find_spec("keras") is None, reason="needs keras")
def test_a_functional_model_trains_a_torch_module():
    code = """
        import keras

        net = torch.nn.Linear(3, 2)
        apply, params, state = wrap_module(net)
        call = lambda params, inputs: apply(params, state, inputs)[0]
        inputs = keras.Input((3,))
        model = keras.Model(inputs, keras.layers.JaxLayer(call, params=params)(inputs))
        assert model.output_shape == (None, 2)
        x = torch.randn(8, 3)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.train_on_batch(x.numpy(force=True), np.zeros((8, 2)))
        net(x).square().mean().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
        np.testing.assert_allclose(model(x.numpy(force=True)), net(x).numpy(force=True), atol=1e-5)
    """
    run_script(code, env={"KERAS_BACKEND": "jax"})
