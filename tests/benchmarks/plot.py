import matplotlib.pyplot as plt

TITLES = {
    "tiny": "tiny: merges a second",
    "orders": "orders: % of the limit",
    "edits": "edits: % of the limit",
    "bestof": "bestof: rounds a second",
}


def plot(peers, path):
    figure, panels = plt.subplots(1, len(TITLES), figsize=(13, 3.6), sharey=True, layout="tight")
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        for row, (name, results) in enumerate(peers.items()):
            if result := results.get(workload):
                size = result["merges_per_s"] * 100 / (result["limit_per_s"] or 100)
                colour = "#0b7285" if row == 0 else "#ced4da" if "expert" in name else "#868e96"
                panel.bar_label(panel.barh(row, size, color=colour), [f"{size:,.0f}"], padding=3)
        panel.set(title=title, xticks=[], yticks=range(len(peers)), yticklabels=list(peers))
        panel.margins(x=0.25)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
