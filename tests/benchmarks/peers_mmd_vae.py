"""pythae's VAE and InfoVAE with 16 latents and cross-entropy: around its MNIST ResNet, or an expert's small network."""

import math

import torch
import torch.nn.functional as F
from harness import expert_optimizers, shuffled_batches, train_as_expert, train_for
from peers_vqvae import images_of
from torch import nn


@torch.no_grad()
def score(model, folder):
    """The ELBO from one draw an image, and the PSNR of decoding the posterior's mean."""
    images, nats, squares = images_of(folder, "test"), 0, 0
    for batch in images.split(500):
        posterior = model.encoder(batch)
        mean, log_var = posterior.embedding, posterior.log_covariance
        drawn = model.decoder(mean + (log_var / 2).exp() * torch.randn_like(mean)).reconstruction
        nats += F.binary_cross_entropy(drawn, batch, reduction="sum").item()
        nats += (mean.square() + log_var.exp() - 1 - log_var).sum().item() / 2
        squares += F.mse_loss(model.decoder(mean).reconstruction, batch, reduction="sum").item()
    return {"elbo": -nats / len(images), "psnr": -10 * math.log10(squares / images.numel())}


def fit(name, folder, seconds):
    """The trained model of this name in pythae, and its figures."""
    import pythae.models
    from pythae.models.nn.benchmarks.mnist import Decoder_ResNet_AE_MNIST, Encoder_ResNet_VAE_MNIST

    configure = pythae.models.VAEConfig if name == "VAE" else pythae.models.INFOVAE_MMD_Config
    config = configure(input_dim=(1, 28, 28), latent_dim=16, reconstruction_loss="bce")
    model = getattr(pythae.models, name)(config, Encoder_ResNet_VAE_MNIST(config), Decoder_ResNet_AE_MNIST(config))
    images = images_of(folder, "train")
    optimizer, batches = torch.optim.Adam(model.parameters(), 1e-3), shuffled_batches(len(images), 64)
    cost = train_for(seconds, optimizer, batches, lambda indices: model({"data": images[indices]}).loss)
    return model.eval(), cost | score(model, folder)


def pythae_vae(folder, seconds):
    return fit("VAE", folder, seconds)[1]


def expert(folder, seconds):
    """pythae's VAE around two convolutions and a dense layer each way. The decoder's work is all at 7 x 7."""
    from pythae.models import VAE, VAEConfig
    from pythae.models.base.base_utils import ModelOutput
    from pythae.models.nn import BaseDecoder, BaseEncoder

    class Encoder(BaseEncoder):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.Sequential(
                nn.Conv2d(1, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.SiLU()
            )
            self.dense = nn.Sequential(nn.Linear(7 * 7 * 32, 256), nn.SiLU(), nn.Linear(256, 2 * 16))

        def forward(self, images):
            features = self.convolutions(3 * images - 1).flatten(1)
            mean, log_var = self.dense(features).chunk(2, 1)
            return ModelOutput(embedding=mean, log_covariance=log_var.clamp(max=5))

    class Decoder(BaseDecoder):
        def __init__(self):
            super().__init__()
            self.dense = nn.Sequential(nn.Linear(16, 256), nn.SiLU(), nn.Linear(256, 7 * 7 * 32), nn.SiLU())
            self.convolutions = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.SiLU(), nn.Conv2d(32, 4 * 4, 3, 1, 1))

        def forward(self, latents):
            grid = self.dense(latents).view(-1, 7, 7, 32).permute(0, 3, 1, 2)
            logits = F.pixel_shuffle(self.convolutions(grid), 4)
            return ModelOutput(reconstruction=logits.clamp(-15, 15).sigmoid())

    config = VAEConfig(input_dim=(1, 28, 28), latent_dim=16, reconstruction_loss="bce")
    model = VAE(config, Encoder(), Decoder()).to(memory_format=torch.channels_last)
    images = images_of(folder, "train")
    optimizers = expert_optimizers(model, lr=0.008, weight_decay=0.01, muon=False)
    batches = shuffled_batches(len(images), 64)
    cost = train_as_expert(seconds, optimizers, batches, lambda indices, _: model({"data": images[indices]}).loss)
    return cost | score(model.eval(), folder)
