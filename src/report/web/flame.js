// Zoom and search for the flame graph. Names are only ever set as text.
(() => {
	const WIDTH = 1200;
	const LETTER_WIDTH = 7;
	const SLACK = 1e-8;
	const status = document.getElementById("flame-status");
	const search = /** @type {HTMLInputElement | null} */ (document.getElementById("flame-search"));
	if (!status || !search)
		return;
	const hint = status.textContent;

	const cells = Array.from(document.querySelectorAll(".cell"), (element) => {
		const group = /** @type {SVGGElement} */ (element);
		const [title, rect, text] = Array.from(group.children);
		return {
			group, title, rect, text,
			name: group.dataset.name ?? "",
			start: Number(group.dataset.start),
			share: Number(group.dataset.share),
			y: Number(rect.getAttribute("y")),
			colour: rect.getAttribute("fill") ?? "",
		};
	});

	/** @param {(typeof cells)[number]} focus */
	function zoom(focus) {
		for (const cell of cells) {
			const from = Math.max(cell.start, focus.start);
			const to = Math.min(cell.start + cell.share, focus.start + focus.share);
			const width = (to - from) / focus.share * WIDTH;
			cell.group.style.display = to - from > SLACK ? "" : "none";
			if (to - from <= SLACK)
				continue;
			const x = (from - focus.start) / focus.share * WIDTH;
			const room = Math.floor((width - 6) / LETTER_WIDTH);
			cell.group.style.opacity = cell.y < focus.y ? "0.55" : "";
			cell.rect.setAttribute("x", String(x));
			cell.rect.setAttribute("width", String(width));
			cell.text.setAttribute("x", String(x + 3));
			cell.text.textContent =
				room < 3 ? "" : cell.name.length <= room ? cell.name : cell.name.slice(0, room - 1) + "\u2026";
		}
	}

	for (const cell of cells) {
		cell.group.style.cursor = "pointer";
		cell.group.addEventListener("click", () => zoom(cell));
		cell.group.addEventListener("mouseenter", () => (status.textContent = cell.title.textContent));
	}

	search.addEventListener("input", () => {
		const wanted = search.value.trim().toLowerCase();
		const matches = cells.slice(1).filter((cell) => wanted && cell.name.toLowerCase().includes(wanted));
		for (const cell of cells)
			cell.rect.setAttribute("fill", cell.colour);
		// A match inside another adds nothing.
		let covered = 0;
		let end = 0;
		for (const cell of matches.sort((a, b) => a.start - b.start)) {
			cell.rect.setAttribute("fill", "#f3b73c");
			covered += Math.max(0, cell.start + cell.share - Math.max(cell.start, end));
			end = Math.max(end, cell.start + cell.share);
		}
		const share = `${(100 * covered).toFixed(1)}%`;
		const isPartial = document.getElementById("flame")?.hasAttribute("data-partial");
		status.textContent =
			!wanted ? hint
			: isPartial ? `Matched: at least ${share}. The narrowest frames are left out; --filter counts them too.`
			: `Matched: ${share}`;
	});
})();
