"""Two customary pipelines, a plain convnet and timm's ResNet-18 fed image by image from PIL, and an expert's."""

import torch
import torch.nn.functional as F
from harness import convnet, expert_optimizers, fashion_mnist, shuffled_batches, train_as_expert, train_for
from PIL import Image
from torch import nn
from torchvision import transforms


def fit(model, folder, seconds):
    images, labels = fashion_mnist(folder, "train")
    plain = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
    augment = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip(), plain])

    def loss_of(indices):
        batch = torch.stack([augment(Image.fromarray(images[i])) for i in indices.tolist()])
        return F.cross_entropy(model(batch), torch.from_numpy(labels)[indices], label_smoothing=0.1)

    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    cost = train_for(seconds, optimizer, shuffled_batches(len(images), 128), loss_of)
    model.eval()
    test_images, test_labels = fashion_mnist(folder, "test")
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in torch.stack([plain(x) for x in test_images]).split(500)])
    return cost | {"top1": float((logits.argmax(1).numpy() == test_labels).mean())}


def plain_convnet(folder, seconds):
    return fit(nn.Sequential(convnet(1), nn.Linear(128, 10)), folder, seconds)


def timm_resnet18(folder, seconds):
    import timm

    return fit(timm.create_model("resnet18", in_chans=1, num_classes=10), folder, seconds)


def expert(folder, seconds):
    """Four narrow convolutions, three with a stride, and a hidden layer. Muon, and no augmentation."""

    def centred(split):
        images, labels = fashion_mnist(folder, split)
        return torch.from_numpy(images)[:, None] / 255 - 0.3, torch.from_numpy(labels)

    def conv(inputs, outputs, kernel, stride):
        layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
        return [layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    body = [*conv(1, 24, 4, 2), *conv(24, 48, 3, 2), *conv(48, 48, 3, 1), *conv(48, 96, 3, 2)]
    head = [nn.Flatten(), nn.Linear(96 * 4 * 4, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)]
    model = nn.Sequential(*body, *head).to(memory_format=torch.channels_last)
    images, labels = centred("train")

    def loss_of(indices, spent):
        return F.cross_entropy(model(images[indices]), labels[indices], label_smoothing=0.1)

    optimizers = expert_optimizers(model, lr=0.012, weight_decay=0.1)
    cost = train_as_expert(seconds, optimizers, shuffled_batches(len(images), 64), loss_of)
    model.eval()
    test_images, test_labels = centred("test")
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in test_images.split(100)])
    return cost | {"top1": (logits.argmax(1) == test_labels).float().mean().item()}
