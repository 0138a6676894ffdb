"""Run files: YAML whose keys are the Trainer's arguments.

`parsing` turns the text into a tree of nodes that know their lines, and `document` applies the overrides to it.
`checking` compares the tree with the signatures of what it names, and lists the calls to make. `building` makes those
calls. Each stage adds what it finds wrong to `Problems` and goes on, so that all mistakes are reported at once.
`commands` has the subcommands that use these stages.
"""
