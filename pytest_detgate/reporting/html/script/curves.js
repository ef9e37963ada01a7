// Precision and recall curves, with a confidence threshold that is set by pointer or keyboard.

import { navigate } from "./router.js";
import { clamp, cloneTemplate, createHtml, createPartFinder, formatInteger } from "./utils.js";

// These must equal the extent of the axes in templates/controls.html.
const PLOT_WIDTH = 300;
const PLOT_HEIGHT = 200;

function computeCurvePoint(conf, tp, fp, labelCount) {
  const precision = tp / Math.max(tp + fp, 1);
  const recall = tp / Math.max(labelCount, 1);
  const f1 = 2 * tp / Math.max(tp + fp + labelCount, 1);
  return { conf, tp, fp, fn: labelCount - tp, precision, recall, f1 };
}

/** Return the last of `items` with the lowest `getCost(item)`. */
function findMinBy(items, getCost) {
  return items.reduce((best, item) => (getCost(item) <= getCost(best) ? item : best));
}

function toPlotCoordinates(x, y) {
  return [PLOT_WIDTH * x, PLOT_HEIGHT * (1 - y)];
}

export class CurvesPanel {
  constructor(element, data) {
    Object.assign(this, { element, data, getPart: createPartFinder(element) });
    element.querySelector(".fallback").replaceWith(cloneTemplate("curves"));
    const classMenu = this.getPart("class");
    classMenu.append(...data.classes.slice(1).map(({ cls }) => createHtml("option", { value: cls }, cls)));
    classMenu.addEventListener("change", ({ target }) => navigate({ panel: element.id, class: target.value }));

    for (const input of [this.getPart("slider"), this.getPart("conf")]) {
      input.addEventListener("change", () => this.selectPoint(this.findNearestPoint(input.valueAsNumber)));
    }
    this.getPart("slider").addEventListener("input", ({ target }) => {
      this.showPoint(this.findNearestPoint(target.valueAsNumber));
    });
    this.getPart("best-f1").addEventListener("click", () => {
      this.selectPoint(findMinBy(this.points, (point) => -point.f1));
    });
    this.bindPlot("conf-plot", (x) => this.findNearestPoint(Math.round(100 * x) / 100));
    this.bindPlot("pr-plot", (x, y) => {
      return findMinBy(this.precisionPoints, (point) => Math.hypot(point.recall - x, point.precision - y));
    });
  }

  /** Handle pointer events on the plot `name`. `findPoint(x, y)` takes axis values from 0 to 1. */
  bindPlot(name, findPoint) {
    const plot = this.getPart(name);
    const findPointAtEvent = ({ clientX, clientY }) => {
      const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(plot.getScreenCTM().inverse());
      return findPoint(clamp(x / PLOT_WIDTH, 0, 1), clamp(1 - y / PLOT_HEIGHT, 0, 1));
    };
    plot.addEventListener("pointermove", (event) => this.showPoint(findPointAtEvent(event)));
    plot.addEventListener("pointerleave", () => this.showPoint(this.selectedPoint));
    plot.addEventListener("click", (event) => this.selectPoint(findPointAtEvent(event)));
  }

  render(state) {
    this.state = state;
    const { thresholds, classes } = this.data;
    const curve = classes.find(({ cls }) => cls === state.class) ?? classes[0];
    this.curve = curve;
    this.points = thresholds
      .map((conf, index) => computeCurvePoint(conf, curve.tp[index], curve.fp[index], curve.label_count))
      .filter((point) => point.conf >= curve.min_score);
    // Precision is undefined at a threshold that leaves no detections.
    const withDetections = this.points.filter((point) => point.tp + point.fp);
    this.precisionPoints = withDetections.length ? withDetections : this.points.slice(0, 1);
    const drawLine = (name, points, xKey, yKey) => {
      const coordinates = points.map((point) => toPlotCoordinates(point[xKey], point[yKey]));
      this.getPart(name).setAttribute("points", coordinates.join(" "));
    };
    drawLine("pr-line", this.precisionPoints, "recall", "precision");
    drawLine("precision-line", this.precisionPoints, "conf", "precision");
    drawLine("recall-line", this.points, "conf", "recall");
    this.getPart("current-conf").setAttribute("d", `M${PLOT_WIDTH * curve.conf} 0V${PLOT_HEIGHT}`);
    this.getPart("class").value = curve.cls ?? "";
    this.selectedPoint = this.findNearestPoint(Number(state.conf ?? curve.conf));
    this.showPoint(this.selectedPoint);
  }

  findNearestPoint(conf) {
    const target = Number.isFinite(conf) ? conf : this.curve.conf;
    return findMinBy(this.points, (point) => Math.abs(point.conf - target));
  }

  selectPoint(point) {
    navigate({ ...this.state, conf: String(point.conf) }, { replace: "conf" in this.state });
  }

  showPoint(point) {
    const { cls, label_count: labelCount } = this.curve;
    const moveMarker = (name, x, y) => {
      this.getPart(name).setAttribute("transform", `translate(${toPlotCoordinates(x, y)})`);
    };
    moveMarker("pr-marker", point.recall, point.precision);
    moveMarker("precision-marker", point.conf, point.precision);
    moveMarker("recall-marker", point.conf, point.recall);
    this.getPart("slider").value = point.conf;
    this.getPart("conf").value = point.conf;
    const metrics = (labelCount ? ["precision", "recall", "f1"] : ["precision"])
      .map((name) => `${name === "f1" ? "F1" : name} ${point[name].toFixed(3)}`);
    const counts = ["tp", "fp", "fn"].map((name) => `${name} ${formatInteger(point[name])}`);
    this.getPart("readout").replaceChildren(
      `At conf > ${point.conf}: `,
      createHtml("b", {}, metrics.join(", ")),
      ` (${counts.join(", ")})`,
    );
    this.getPart("setting").textContent = cls === undefined
      ? `detgate_conf = "${point.conf}"`
      : `detgate_class_conf = [${JSON.stringify(`${cls} = ${point.conf}`)}]`;
  }
}
