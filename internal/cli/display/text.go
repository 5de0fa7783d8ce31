// Package display writes for people and for scripts. Names and error texts come from workloads, plugins
// and peers, so nothing that it writes holds a control sequence of theirs.
package display

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"
	"unicode/utf8"
)

// Line returns text on one line, with what is not printable written as an escape.
func Line(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if strconv.IsPrint(r) && (r != utf8.RuneError || size > 1) {
			out.WriteString(text[:size])
		} else {
			quoted := strconv.Quote(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return out.String()
}

// Text is Line, but keeps line breaks. Later lines are indented, so that none can pass for a new message.
func Text(text string) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	for i, line := range lines {
		lines[i] = Line(strings.ReplaceAll(line, "\t", " "))
	}
	return strings.Join(lines, "\n  ")
}

// Table writes rows in aligned columns. An empty cell shows as a dash.
func Table(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			if cells[i] = Line(cell); cell == "" {
				cells[i] = "-"
			}
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}

// JSON writes a value as indented JSON.
func JSON(w io.Writer, value any) error {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	// The encoder leaves DEL, the C1 controls and the direction overrides as they are.
	var out []byte
	for _, r := range string(encoded) {
		if r == '\n' || strconv.IsPrint(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	_, err = w.Write(append(out, '\n'))
	return err
}

// WithoutEmptyColumn leaves the column under a heading out of a table, if no row has anything in it.
func WithoutEmptyColumn(rows [][]string, heading string) [][]string {
	column := slices.Index(rows[0], heading)
	if slices.ContainsFunc(rows[1:], func(row []string) bool { return row[column] != "" }) {
		return rows
	}
	return WithoutColumn(rows, heading)
}

// WithoutColumn leaves the column under a heading out of a table.
func WithoutColumn(rows [][]string, heading string) [][]string {
	column := slices.Index(rows[0], heading)
	for i, row := range rows {
		rows[i] = slices.Delete(row, column, column+1)
	}
	return rows
}
