"""Denoisers, an autoencoder, and sampling loops whose schedulers count their steps."""

import diffusers
import torch

from zoo import remedies
from zoo.entry import Calling, Entry, Way, inputs

SMALL = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}


def unet():
    return diffusers.UNet2DModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        dropout=0.1,
        **SMALL,
    )


def conditional_unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **SMALL,
    )


def transformer():
    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, in_channels=3, num_layers=1, sample_size=8
    )


def autoencoder():
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **SMALL,
    )


def images():
    return torch.randn(2, 3, 8, 8)


def times():
    return torch.randint(1000, (2,))


class Sampler(torch.nn.Module):
    """The denoising loop of diffusers' guide. Each call starts the scheduler anew."""

    def __init__(self, scheduler):
        super().__init__()
        self.denoiser, self.scheduler = torch.nn.Conv2d(3, 3, 3, padding=1), scheduler

    def forward(self, sample):
        self.scheduler.set_timesteps(4)
        for time in self.scheduler.timesteps:
            sample = self.scheduler.step(self.denoiser(sample).tanh(), time, sample).prev_sample
        return sample


class Stepper(Sampler):
    """One step of that loop for each call, so the scheduler's count must pass between calls."""

    def __init__(self, scheduler):
        super().__init__(scheduler)
        scheduler.set_timesteps(10)
        scheduler.set_begin_index(0)
        self.forward(images())  # The count is `None` until the first step.

    def forward(self, sample):
        time = self.scheduler.timesteps[0]
        return self.scheduler.step(self.denoiser(sample), time, sample).prev_sample


class SamplerParts(Sampler):
    """That loop in pieces, for a loop in JAX. A call without an index starts it anew."""

    def forward(self, sample, index=None):
        if index is None:
            self.scheduler.set_timesteps(4)
            return sample
        time = self.scheduler.timesteps[index]
        return self.scheduler.step(self.denoiser(sample).tanh(), time, sample).prev_sample


def reset_and_sample(call, net, sample):
    call(sample)
    for index in range(4):
        sample = call(sample, index)
    return sample


def denoising_loss():
    scheduler = diffusers.DDPMScheduler()

    def loss(net, clean):
        noise, time = torch.randn_like(clean), times()
        predicted = net(scheduler.add_noise(clean, noise, time), time).sample
        return torch.nn.functional.mse_loss(predicted, noise)

    return Calling(unet(), loss)


def sampler(name):
    scheduler_class = getattr(diffusers, f"{name}Scheduler")
    return Entry(lambda: Sampler(scheduler_class()), lambda: inputs(images()))


ENTRIES = {
    "unet": Entry(unet, lambda: inputs(images(), times())),
    "conditional_unet": Entry(
        conditional_unet, lambda: inputs(images(), times(), torch.randn(2, 4, 8))
    ),
    "transformer": Entry(transformer, lambda: inputs(images(), times(), times())),
    "autoencoder": Entry(autoencoder, lambda: inputs(images()), static={"sample_posterior": True}),
    "denoising_loss": Entry(denoising_loss, lambda: inputs(images())),
    "ddpm": sampler("DDPM"),
    "ddim": sampler("DDIM"),
    "euler_ancestral": sampler("EulerAncestralDiscrete"),
    "dpm_solver": sampler("DPMSolverMultistep"),
    "flow_matching": sampler("FlowMatchEulerDiscrete"),
    "euler_step": Entry(
        lambda: Stepper(diffusers.EulerDiscreteScheduler()),
        lambda: inputs(images()),
        stateful=True,
        refusals=(remedies.MUTABLE, remedies.STATEFUL),
    ),
    "reset_in_the_sampler": Entry(
        lambda: SamplerParts(diffusers.EulerDiscreteScheduler()),
        lambda: inputs(images()),
        program=reset_and_sample,
        stateful=True,
        omits=(Way.FROZEN, Way.WRAP_MODULE),
        refusals=(remedies.STATEFUL,),
    ),
}
