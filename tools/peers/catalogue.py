"""The engines, by the names that the command line takes."""

TITLES = {
    "towerflow": "towerflow",
    "bare": "a bare loop",
    "ddp": "default DDP",
    "tuned": "hand-tuned DDP",
    "no-exchange": "no exchange",
    "ignite": "Ignite",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "import": "importing torch and building an optimizer",
    "torch-save": "`torch.save` with fsync",
}
# Those that are not always installed: each one's name is its module's, and this is its distribution's.
PEERS = {"ignite": "pytorch-ignite", "accelerate": "accelerate", "lightning": "lightning"}
