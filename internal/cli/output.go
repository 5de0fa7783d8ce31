package cli

import (
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

// say writes one line of a command's result.
func say(cmd *cobra.Command, format string, args ...any) error {
	_, err := fmt.Fprintln(cmd.OutOrStdout(), display.Line(fmt.Sprintf(format, args...)))
	return err
}

// remark writes one line that is no part of the result.
func remark(cmd *cobra.Command, format string, args ...any) {
	cmd.PrintErrln(display.Line(fmt.Sprintf(format, args...)))
}

// jsonFlag chooses between output for people and for scripts.
type jsonFlag bool

func (j *jsonFlag) bind(cmd *cobra.Command) {
	cmd.Flags().BoolVar((*bool)(j), "json", false, "print JSON")
}

// table writes the value as JSON, or else the rows.
func (j jsonFlag) table(cmd *cobra.Command, value any, rows [][]string) error {
	if j {
		return display.JSON(cmd.OutOrStdout(), value)
	}
	return display.Table(cmd.OutOrStdout(), rows)
}

// line writes the value as JSON, or else the text.
func (j jsonFlag) line(cmd *cobra.Command, value any, format string, args ...any) error {
	if j {
		return display.JSON(cmd.OutOrStdout(), value)
	}
	return say(cmd, format, args...)
}

func localTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(time.DateTime)
}

func fromUnix(seconds int64) time.Time {
	if seconds <= 0 {
		return time.Time{}
	}
	return time.Unix(seconds, 0).UTC()
}

// withoutEmptyColumn leaves the column under a heading out of a table, if no row has anything in it.
func withoutEmptyColumn(rows [][]string, heading string) [][]string {
	column := slices.Index(rows[0], heading)
	if slices.ContainsFunc(rows[1:], func(row []string) bool { return row[column] != "" }) {
		return rows
	}
	return withoutColumn(rows, heading)
}

func withoutColumn(rows [][]string, heading string) [][]string {
	column := slices.Index(rows[0], heading)
	for i, row := range rows {
		rows[i] = slices.Delete(row, column, column+1)
	}
	return rows
}
