package volume

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// The limits of a schedule.
const (
	shortestPeriod = time.Second
	mostPeriods    = 8
	mostKept       = 1000 // for one period
)

// Schedule says how often a volume is snapshotted or backed up, and how many of those copies are kept. It is empty for never.
type Schedule []Retention

// Retention is one part of a schedule: a snapshot in each period, of which the last Count are kept.
type Retention struct {
	Period Period
	Count  int
}

// Period divides time, in UTC. It is a duration, but for Monthly.
type Period time.Duration

// Monthly is the period of calendar months. As a duration it is just above the longest, so that no other equals it.
const Monthly = Period(31*24*time.Hour + 1)

var namedPeriods = map[string]Period{
	"hourly": Period(time.Hour), "daily": Period(24 * time.Hour), "weekly": Period(7 * 24 * time.Hour), "monthly": Monthly,
}

// Start returns when the period that holds t began.
func (p Period) Start(t time.Time) time.Time {
	if t = t.UTC(); p == Monthly {
		return time.Date(t.Year(), t.Month(), 1, 0, 0, 0, 0, time.UTC)
	}
	return t.Truncate(time.Duration(p)) // That counts from the start of year 1, which was a Monday.
}

// Next returns when the period after the one that holds t begins.
func (p Period) Next(t time.Time) time.Time {
	if p == Monthly {
		return p.Start(t).AddDate(0, 1, 0)
	}
	return p.Start(t).Add(time.Duration(p))
}

// Shortest returns the length of the schedule's shortest period, or 0 if it has none.
func (s Schedule) Shortest() (shortest time.Duration) {
	for i, r := range s {
		if i == 0 || time.Duration(r.Period) < shortest {
			shortest = time.Duration(r.Period)
		}
	}
	return shortest
}

// ParseSchedule reads PERIOD=COUNT,... or, for no schedule, "none" or nothing.
func ParseSchedule(text string) (Schedule, error) { return parseSchedule(ScheduleKey, text) }

func parseBackupSchedule(text string) (Schedule, error) {
	return parseSchedule(BackupScheduleKey, text)
}

func parseSchedule(key, text string) (s Schedule, err error) {
	refuse := func(format string, args ...any) (Schedule, error) {
		return nil, ErrInvalid.Errorf("parameter %s is %.80q, but %s: give PERIOD=COUNT,... as in 15m=4,daily=7, or none", key, text, fmt.Sprintf(format, args...))
	}
	if isNoSchedule(text) {
		return nil, nil
	}
	for part := range strings.SplitSeq(text, ",") {
		if part = strings.TrimSpace(part); part == "" {
			continue
		}
		name, number, _ := strings.Cut(part, "=")
		name = strings.TrimSpace(name)
		period, isNamed := namedPeriods[strings.ToLower(name)]
		if !isNamed {
			duration, err := ParseDuration(name)
			if period = Period(duration); err != nil || duration < shortestPeriod {
				return refuse("%.20q is none of hourly, daily, weekly, monthly and a duration of at least 1s in s, m, h, d and w", name)
			}
		}
		count, err := strconv.Atoi(strings.TrimSpace(number))
		switch {
		case err != nil || count < 1 || count > mostKept:
			return refuse("%s needs a count from 1 to %d", name, mostKept)
		case slices.ContainsFunc(s, func(r Retention) bool { return r.Period == period }):
			return refuse("it has the period %s twice", name)
		case len(s) == mostPeriods:
			return refuse("it has more than %d periods", mostPeriods)
		}
		s = append(s, Retention{period, count})
	}
	if len(s) == 0 {
		return refuse("it names no period")
	}
	return s, nil
}

func isNoSchedule(text string) bool {
	text = strings.TrimSpace(text)
	return text == "" || strings.EqualFold(text, "none")
}
