"""VQ-VAEs built with vector-quantize-pytorch (49 codes an image) and pythae (16 codes an image)."""

import math

import torch
import torch.nn.functional as F
from harness import expert_optimizers, fashion_mnist, shuffled_batches, train_as_expert, train_for
from torch import nn


def images_of(folder, split):
    return torch.from_numpy(fashion_mnist(folder, split)[0])[:, None] / 255


@torch.no_grad()
def score(reconstruct, folder):
    images = images_of(folder, "test")
    outputs, codes = zip(*map(reconstruct, images.split(500)), strict=True)
    mse = F.mse_loss(torch.cat(outputs).clamp(0, 1), images).item()
    return {"psnr": -10 * math.log10(mse), "codes_used": len(torch.cat(codes).unique())}


def vector_quantize_pytorch(folder, seconds):
    from vector_quantize_pytorch import VectorQuantize

    encoder = nn.Sequential(
        *[nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()],
        *[nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 16, 1)],
    )
    quantizer = VectorQuantize(
        dim=16,
        codebook_size=512,
        kmeans_init=True,
        dead_code_threshold_ratio=0.1,
        commitment_weight=0.25,
        accept_image_fmap=True,
    )
    decoder = nn.Sequential(
        *[nn.Conv2d(16, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()],
        *[nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 1, 4, 2, 1)],
    )
    model = nn.ModuleList([encoder, quantizer, decoder])
    images = images_of(folder, "train")

    def loss_of(indices):
        quantized, _, commitment = quantizer(encoder(images[indices]))
        return F.mse_loss(decoder(quantized), images[indices]) + commitment.sum()

    def reconstruct(batch):
        quantized, codes, _ = quantizer(encoder(batch))
        return decoder(quantized), codes

    cost = train_for(seconds, torch.optim.Adam(model.parameters(), 2e-3), shuffled_batches(len(images), 64), loss_of)
    model.eval()
    return cost | score(reconstruct, folder)


def pythae(folder, seconds):
    from pythae.models import VQVAE, VQVAEConfig
    from pythae.models.nn.benchmarks.mnist import Decoder_ResNet_VQVAE_MNIST, Encoder_ResNet_VQVAE_MNIST

    config = VQVAEConfig(input_dim=(1, 28, 28), latent_dim=16, num_embeddings=512, use_ema=True)
    model = VQVAE(config, Encoder_ResNet_VQVAE_MNIST(config), Decoder_ResNet_VQVAE_MNIST(config))
    images = images_of(folder, "train")

    def reconstruct(batch):
        output = model({"data": batch})
        return output.recon_x, output.quantized_indices

    optimizer, batches = torch.optim.Adam(model.parameters(), 1e-3), shuffled_batches(len(images), 64)
    cost = train_for(seconds, optimizer, batches, lambda indices: model({"data": images[indices]}).loss)
    model.eval()
    return cost | score(reconstruct, folder)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=1)
        self.mix = nn.Conv2d(width, width, 1, bias=False)
        nn.init.zeros_(self.mix.weight)

    def forward(self, x):
        return x + self.mix(F.silu(self.spatial(x)))


def expert(folder, seconds):
    """vector-quantize-pytorch between networks that stay on the 7 x 7 grid, with Muon and small batches."""
    from vector_quantize_pytorch import VectorQuantize

    quantizer = VectorQuantize(
        dim=8,
        codebook_size=512,
        decay=0.9,
        kmeans_init=True,
        kmeans_iters=3,
        dead_code_threshold_ratio=0.1,
        reset_cluster_size_ratio=1.0,
        rotation_trick=False,
        commitment_weight=0.25,
    )
    encoder = nn.Sequential(nn.Conv2d(1, 64, 4, stride=4), Block(64), nn.Conv2d(64, 8, 1))
    decoder = nn.Sequential(nn.Conv2d(8, 64, 3, padding=1), Block(64), Block(64), nn.Conv2d(64, 16, 1))
    networks = nn.ModuleList([encoder, decoder]).to(memory_format=torch.channels_last)
    images = images_of(folder, "train")

    def autoencode(batch):
        latents = encoder(4 * batch - 2).movedim(1, 3)
        quantized, codes, commitment = quantizer(latents.flatten(1, 2))
        folded = decoder(quantized.view_as(latents).movedim(3, 1))
        return F.pixel_shuffle(folded, 4) / 4 + 0.5, codes, commitment.sum()

    def loss_of(indices, _):
        batch = images[indices]
        outputs, _, commitment = autoencode(batch)
        return F.mse_loss(outputs, batch).log() / 2 + commitment  # the nats of a Gaussian of the best scale

    optimizers = expert_optimizers(networks, lr=0.015, weight_decay=0.01)
    cost = train_as_expert(seconds, optimizers, shuffled_batches(len(images), 32), loss_of, clip=1)
    quantizer.eval()
    return cost | score(lambda batch: autoencode(batch)[:2], folder)
