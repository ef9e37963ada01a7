// Synchronized zooming and panning of an image's frames, by wheel, drag and pinch.

import { clamp } from "./utils.js";

const MIN_VISIBLE_WIDTH = 24; // Image pixels, at the maximum zoom.
const DRAG_THRESHOLD = 4; // Screen pixels. A shorter movement is a click.

export class ZoomController {
  constructor(frames, panes, onChange) {
    Object.assign(this, { frames, panes, onChange });
    this.pointers = new Map();
    for (const frame of frames) {
      frame.addEventListener("wheel", (event) => this.handleWheel(frame, event), { passive: false });
      frame.addEventListener("pointerdown", (event) => this.handlePointerDown(event));
      frame.addEventListener("pointermove", (event) => this.handlePointerMove(frame, event));
      for (const name of ["pointerup", "pointercancel", "pointerleave"]) {
        frame.addEventListener(name, (event) => this.pointers.delete(event.pointerId));
      }
    }
    this.reset();
  }

  reset() {
    this.setViewport(1, 0.5, 0.5);
  }

  /** Set the zoom `factor` and the center. `x` and `y` are normalized, so images of different sizes stay aligned. */
  setViewport(factor, x, y) {
    this.factor = clamp(factor, 1, Math.max(this.panes[0].width / MIN_VISIBLE_WIDTH, 1));
    const half = 0.5 / this.factor;
    this.x = clamp(x, half, 1 - half);
    this.y = clamp(y, half, 1 - half);
    this.panes.forEach(({ width, height }, index) => {
      const viewBox = [(this.x - half) * width, (this.y - half) * height, 2 * half * width, 2 * half * height];
      this.frames[index].setAttribute("viewBox", viewBox.join(" "));
    });
    this.onChange();
  }

  /** Multiply the zoom factor by `multiplier`, keeping the normalized point `anchor` fixed on the screen. */
  zoomBy(multiplier, anchor = this) {
    const previousFactor = this.factor;
    this.setViewport(previousFactor * multiplier, this.x, this.y);
    const ratio = previousFactor / this.factor;
    this.setViewport(this.factor, anchor.x + (this.x - anchor.x) * ratio, anchor.y + (this.y - anchor.y) * ratio);
  }

  zoomToBox([x1, y1, x2, y2], { width, height }) {
    const relativeSize = Math.max((x2 - x1) / width, (y2 - y1) / height);
    this.setViewport(1 / (4 * relativeSize), (x1 + x2) / 2 / width, (y1 + y2) / 2 / height);
  }

  /** Convert a pointer event's screen position to image coordinates from 0 to 1. */
  toNormalizedPoint(frame, { clientX, clientY }) {
    const { width, height } = this.panes[this.frames.indexOf(frame)];
    const point = new DOMPoint(clientX, clientY).matrixTransform(frame.getScreenCTM().inverse());
    return { x: point.x / width, y: point.y / height };
  }

  handleWheel(frame, event) {
    event.preventDefault();
    this.zoomBy(2 ** clamp(-event.deltaY / 250, -0.5, 0.5), this.toNormalizedPoint(frame, event));
  }

  handlePointerDown(event) {
    this.pointers.set(event.pointerId, event);
    this.hasDragged = false;
  }

  handlePointerMove(frame, event) {
    const previous = this.pointers.get(event.pointerId);
    if (!previous || (!this.hasDragged && computeScreenDistance(previous, event) < DRAG_THRESHOLD)) return;
    this.hasDragged = true;
    this.pointers.set(event.pointerId, event);
    const other = [...this.pointers.values()].find((pointer) => pointer !== event);
    if (other) {
      const pinchRatio = computeScreenDistance(event, other) / Math.max(computeScreenDistance(previous, other), 1);
      this.zoomBy(pinchRatio, this.toNormalizedPoint(frame, other));
    } else {
      const [from, to] = [this.toNormalizedPoint(frame, previous), this.toNormalizedPoint(frame, event)];
      this.setViewport(this.factor, this.x + from.x - to.x, this.y + from.y - to.y);
    }
  }
}

function computeScreenDistance(a, b) {
  return Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
}
