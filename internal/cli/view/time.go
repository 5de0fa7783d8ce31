package view

import (
	"time"
)

// FromUnixMilli is FromUnix for milliseconds.
func FromUnixMilli(milliseconds int64) time.Time {
	if milliseconds <= 0 {
		return time.Time{}
	}
	return time.UnixMilli(milliseconds).UTC()
}

// LocalTime formats a time for people. The zero time gives an empty text.
func LocalTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(time.DateTime)
}

// FromUnix converts a time from the driver, in which 0 means none.
func FromUnix(seconds int64) time.Time { return FromUnixMilli(1000 * seconds) }
