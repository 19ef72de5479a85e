"""An async agent runtime whose middleware are async generators."""
