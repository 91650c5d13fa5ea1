// Polls the server while the page is visible, and hands its state to the panels.

import { request } from "./api.js";
import { showAttachments } from "./attachments.js";
import { refreshExperts, refreshFlashes, showBrain } from "./brain.js";
import { isAnswering, showChat } from "./chat.js";
import { showCluster } from "./cluster.js";
import { byId, percent, sleep, update } from "./dom.js";
import { showProfile } from "./profile.js";
import { showSettings } from "./settings.js";

/** @import { State } from "./types.d.ts" */

const STATE_MS = 1000;
const FLASH_MS = 300;

const status = byId("status", HTMLElement);
const progressBar = byId("notice-progress", HTMLProgressElement);

let isBusy = false;

/**
 * @param {string} text
 * @param {"" | "good" | "bad"} tone
 * @param {string} notice
 * @param {number} [share] How far the work in the notice has come.
 */
function setStatus(text, tone, notice = "", share = undefined) {
  update(status, [text]);
  status.className = `badge ${tone}`;
  update(byId("notice-text", HTMLElement), [notice]);
  byId("notice", HTMLElement).hidden = !notice;
  progressBar.hidden = tone !== "";
  progressBar.value = share ?? 0;
}

/** @param {State} state */
function showStatus({ model, scheduler, progress, cluster }) {
  update(byId("model", HTMLElement), [model]);
  isBusy = !!scheduler?.running.length;
  if (!scheduler && progress) {
    const share = progress.done / Math.max(1, progress.total);
    setStatus("loading", "", `${progress.label}: ${percent(share)}`, share);
  } else if (!scheduler) {
    setStatus("loading", "", cluster ? "Waiting for workers" : "Opening the model");
  } else if (cluster?.missing_experts) {
    const notice = `No machine has ${cluster.missing_experts} of the experts; restart the workers that are gone.`;
    setStatus("degraded", "bad", notice);
  } else {
    const queued = scheduler.queued ? `, ${scheduler.queued} queued` : "";
    setStatus(isBusy ? `${scheduler.running.length} running${queued}` : "ready", "good");
  }
}

async function refreshState() {
  /** @type {State} */
  const state = await (await request("dashboard/state")).json();
  for (const show of [showStatus, showChat, showSettings, showAttachments]) show(state);
  for (const show of [showBrain, showCluster, showProfile]) show(state);
  if (state.engine) await refreshExperts();
}

function showOffline() {
  isBusy = false;
  setStatus("offline", "bad", "The server does not answer; see its log. This page keeps trying.");
}

/**
 * @param {number} interval
 * @param {() => Promise<void>} refresh
 */
async function poll(interval, refresh) {
  for (;;) {
    if (!document.hidden) await refresh().catch(showOffline);
    await sleep(interval);
  }
}

const tabs = document.querySelectorAll("nav button");
for (const tab of tabs) {
  tab.addEventListener("click", () => {
    document.body.dataset.view = tab.getAttribute("value") ?? "";
    for (const other of tabs) other.ariaPressed = String(other === tab);
    refreshExperts().catch(showOffline);
  });
}

poll(STATE_MS, refreshState);
poll(FLASH_MS, () => refreshFlashes(isBusy || isAnswering()));
