"""Run files: YAML whose keys are the Trainer's arguments.

`parsing` and `overrides` give a tree of nodes that know their lines. `checking` holds that tree against signatures, and
gives the calls to make. `building` makes them, in the order that `references` asks for.
Each stage notes its problems and goes on, so all are reported at once.
`commands` has the subcommands that use them.
"""
