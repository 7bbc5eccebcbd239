// Opens reports in Chromium, at desktop and phone width and as they print, and fails on a console
// error, a network request or clipped text.
//
//     node check.js [--screenshots FOLDER] REPORT.html...

import path from "node:path";
import { pathToFileURL } from "node:url";
import { parseArgs } from "node:util";
import puppeteer from "puppeteer-core";

const VIEWS = [
  { name: "desktop", width: 1280, media: "screen" },
  { name: "phone", width: 360, media: "screen" },
  { name: "print", width: 718, media: "print" }, // A4, less its margins
];

/** Runs in the page. Text may overflow only a box that scrolls. */
function clippedText() {
  const faults = [];
  const isOutside = (inner, outer) =>
    inner.left < outer.left - 1 || inner.right > outer.right + 1 ||
    inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) {
    faults.push(`the page is ${root.scrollWidth} px wide`);
  }
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode.data.trim();
    const range = document.createRange();
    range.selectNodeContents(walker.currentNode);
    const box = range.getBoundingClientRect();
    if (!text || box.width === 0) continue;
    for (let outer = walker.currentNode.parentElement; outer; outer = outer.parentElement) {
      const overflow = getComputedStyle(outer).overflowX;
      if (overflow === "auto" || overflow === "scroll") break;
      const clips = overflow !== "visible" || outer.matches("svg, td, th, dd, dt, pre, main");
      if (clips && isOutside(box, outer.getBoundingClientRect())) {
        faults.push(`"${text.slice(0, 60)}" does not fit its <${outer.localName}>`);
        break;
      }
    }
  }
  return faults;
}

async function faultsOf(browser, file, view, screenshots) {
  const [page, url, faults] = [await browser.newPage(), pathToFileURL(file).href, []];
  await page.setViewport({ width: view.width, height: 900 });
  await page.emulateMediaType(view.media);
  await page.setRequestInterception(true);
  page.on("request", (request) => {
    if (request.url() === url || request.url().startsWith("data:")) return request.continue();
    faults.push(`it asks for ${request.url()}`);
    return request.abort();
  });
  page.on("console", (message) => faults.push(`console ${message.type()}: ${message.text()}`));
  page.on("pageerror", (error) => faults.push(`console error: ${error.message}`));
  await page.goto(url, { waitUntil: "load" });
  faults.push(...(await page.evaluate(clippedText)));
  if (screenshots) {
    const name = `${path.basename(path.dirname(path.resolve(file)))}-${view.name}.png`;
    await page.screenshot({ path: path.join(screenshots, name), fullPage: true });
  }
  await page.close();
  return faults;
}

const { values, positionals: files } = parseArgs({
  options: { screenshots: { type: "string" } },
  allowPositionals: true,
});
const browser = await puppeteer.launch({
  executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium",
  pipe: true,
  args: ["--no-sandbox", "--disable-gpu", "--disable-background-networking"],
});
try {
  for (const file of files) {
    for (const view of VIEWS) {
      for (const fault of await faultsOf(browser, file, view, values.screenshots)) {
        console.log(`${file} (${view.name}): ${fault}`);
        process.exitCode = 1;
      }
    }
  }
} finally {
  await browser.close();
}
