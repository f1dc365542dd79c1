# Prune the supernet of supernet.yaml to a plain model. `extract` takes one mixer's name, a list with a name for
# each layer, or a placement that the supernet names under `placements`.
#
#   regraft convert SUPERNET OUT -s examples/surgery/extract.yaml
extract: window
