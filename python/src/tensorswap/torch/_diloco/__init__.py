"""DiLoCo: sites train on their own, and now and then average their changes. See docs/internals/diloco.md."""
