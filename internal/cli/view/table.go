package view

import (
	"slices"
)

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
