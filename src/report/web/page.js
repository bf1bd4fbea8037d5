// Sorts the table of sites by the column whose heading is clicked; a second click turns the order round.
(() => {
	const table = /** @type {HTMLTableElement | null} */ (document.getElementById("sites"));
	if (!table || !table.tHead)
		return;
	const headings = Array.from(table.tHead.rows[0].cells);

	/**
	 * @param {HTMLTableCellElement} a
	 * @param {HTMLTableCellElement} b
	 * @returns {number}
	 */
	function compare(a, b) {
		if (a.dataset.value === undefined)
			return (a.textContent ?? "").localeCompare(b.textContent ?? "");
		return Number(b.dataset.value) - Number(a.dataset.value);
	}

	headings.forEach((heading, column) => {
		heading.addEventListener("click", () => {
			const sign = heading.getAttribute("aria-sort") === "descending" ? -1 : 1;
			headings.forEach((other) => other.removeAttribute("aria-sort"));
			heading.setAttribute("aria-sort", sign > 0 ? "descending" : "ascending");
			const rows = Array.from(table.tBodies[0].rows);
			table.tBodies[0].append(...rows.sort((a, b) => sign * compare(a.cells[column], b.cells[column])));
		});
	});
})();
