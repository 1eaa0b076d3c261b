"""Run folders on a disk or in a bucket: their manifests, locks and checkpoints, and the upgrade of earlier formats."""
