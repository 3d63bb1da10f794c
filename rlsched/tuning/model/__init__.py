"""The torch.compile back end. A graph goes through recording, marking, layouts, fusion, tasks and plan, in turn."""
