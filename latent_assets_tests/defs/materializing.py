import dagster as dg


def materialize(definitions, first="00000", last="00002", selection=None, instance=None):
    return dg.materialize(
        definitions.assets,
        resources=definitions.resources,
        selection=selection,
        instance=instance,
        raise_on_error=False,
        tags={
            "dagster/asset_partition_range_start": first,
            "dagster/asset_partition_range_end": last,
        },
    )


def materialized(result):
    """Return the metadata by asset and partition."""
    events = [event.materialization for event in result.get_asset_materialization_events()]
    found = {
        (event.asset_key.to_user_string(), event.partition): {
            name: entry.value for name, entry in event.metadata.items()
        }
        for event in events
    }
    assert len(found) == len(events)
    return found
