"""A model's entry that holds its files itself, to test the cache without compiling anything."""

from tensorlift.compiler import cache


def entry(source, options, build):
    manifest = cache.Manifest(source.name, dict(options))
    if not cache.intact(path := cache.entry_path(manifest, "image", source.fingerprint)):
        with cache.building(source.name, source.check_unchanged) as builder:
            builder.entry(path, manifest, build)
    return path
