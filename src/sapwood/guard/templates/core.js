for (const line of document.querySelectorAll(".guilty")) line.closest("div").scrollTop = line.offsetTop - 6 * line.offsetHeight;

// Over a chart, show the step that is nearest to the pointer, with its values and what happened there.
for (const chart of document.querySelectorAll(".plot svg")) {
  const plot = chart.closest(".plot"), readout = plot.querySelector("output");
  const first = Number(plot.dataset.first), last = Number(plot.dataset.last);
  const lines = Object.entries(JSON.parse(chart.dataset.values)), marked = Object.entries(JSON.parse(plot.dataset.marked));
  const steps = [...lines.flatMap(([, values]) => Object.keys(values).map(Number)), ...marked.flatMap(([, numbers]) => numbers)];
  const show = ({ clientX }) => {
    const box = chart.getBoundingClientRect(), frame = plot.getBoundingClientRect();
    const at = first + ((clientX - box.left) / box.width) * (last - first);
    const step = steps.reduce((best, each) => (Math.abs(each - at) < Math.abs(best - at) ? each : best));
    const events = marked.filter(([kind, numbers]) => kind !== "diverged" && numbers.includes(step)).map(([kind]) => kind);
    const values = lines.filter(([, each]) => step in each).map(([label, each]) => (label ? `${label}: ${each[step]}` : each[step]));
    readout.value = [[`step ${step}`, ...events].join(", "), ...values].join("\n");
    readout.hidden = false;
    const isOnLeft = clientX > box.left + box.width / 2; // so that it never covers the place that it tells of
    readout.style.top = `${box.top - frame.top}px`;
    readout.style.left = isOnLeft ? `${box.left - frame.left}px` : "auto";
    readout.style.right = isOnLeft ? "auto" : `${frame.right - box.right}px`;
  };
  chart.addEventListener("pointermove", show);
  chart.addEventListener("pointerdown", show);
  chart.addEventListener("pointerleave", ({ pointerType }) => (readout.hidden = pointerType === "mouse"));
}
