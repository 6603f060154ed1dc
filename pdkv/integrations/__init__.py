"""The connectors, which translate an inference engine's hooks into pdkv's public API.

Each engine has a folder. The modules beside those folders hold what both connectors need.
"""
