package view

import (
	"fmt"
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

const day = 24 * time.Hour

// Age writes how old something is, in its two largest units. What another clock has dated ahead of this one is new.
func Age(age time.Duration) string {
	switch age = max(age, 0).Round(time.Second); {
	case age < time.Hour:
		return age.String()
	case age < day:
		return fmt.Sprintf("%dh%dm", age/time.Hour, age%time.Hour/time.Minute)
	default:
		return fmt.Sprintf("%dd%dh", age/day, age%day/time.Hour)
	}
}
