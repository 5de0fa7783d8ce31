package volume

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/hostpath-csi/hostpath-csi/pkg/state"
)

// A mutable parameter can be changed after the creation. Each has a short form and a long one. An executable plugin
// is given both, as it is every key that the driver did not take at first, and may have its own use for the short
// one. So for its volumes only the long form is the driver's.

const (
	// ScheduleKey is the short form of the parameter that holds a volume's Schedule.
	ScheduleKey = "snapshot-schedule"

	longPrefix      = "hostpath.csi.local/"
	longScheduleKey = longPrefix + ScheduleKey
)

// IsMutableKey reports whether a key is either form of a mutable parameter.
func IsMutableKey(key string) bool { return key == ScheduleKey || key == longScheduleKey }

// ScheduleText returns a volume's schedule as it was written, or nothing if it has none.
func ScheduleText(rec *state.Volume) string {
	text, isSet := rec.Mutable[ScheduleKey]
	if !isSet {
		text, isSet = rec.Parameters[longScheduleKey]
	}
	if !isSet && !IsExternal(rec) {
		text = rec.Parameters[ScheduleKey]
	}
	if isNoSchedule(text) {
		return ""
	}
	return text
}

// ScheduleOf returns a volume's schedule. An executable's volume from an earlier release may have any text there,
// which then counts as none.
func ScheduleOf(rec *state.Volume) Schedule {
	s, _ := ParseSchedule(ScheduleText(rec))
	return s
}

// CheckMutable refuses mutable parameters that are wrong for every volume.
func CheckMutable(mutable map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(mutable)) {
		if !IsMutableKey(key) {
			return ErrInvalid.Errorf("parameter %q cannot be changed or given as a mutable parameter: only %s can", key, ScheduleKey)
		}
	}
	return checkSchedules(mutable, false)
}

// CheckScheduleParameters refuses a new volume whose parameters hold a bad schedule. Its kind must be known.
func CheckScheduleParameters(rec *state.Volume) error {
	return checkSchedules(rec.Parameters, IsExternal(rec))
}

func checkSchedules(parameters map[string]string, external bool) error {
	long, hasLong := parameters[longScheduleKey]
	short, hasShort := parameters[ScheduleKey]
	if external {
		short, hasShort = "", false
	}
	if hasLong && hasShort && long != short {
		return ErrInvalid.Errorf("parameters %s and %s are the same one, and differ: leave one of them out", ScheduleKey, longScheduleKey)
	}
	_, err := ParseSchedule(cmp.Or(long, short))
	return err
}

// Modify applies mutable parameters to a record whose kind is known, or else changes nothing.
func Modify(rec *state.Volume, mutable map[string]string) error {
	if err := CheckMutable(mutable); err != nil || len(mutable) == 0 {
		return err
	}
	if _, hasShort := mutable[ScheduleKey]; hasShort && IsExternal(rec) {
		return ErrInvalid.Errorf("parameter %s would be that of its plugin %q, whose parameters cannot be changed: give %s", ScheduleKey, rec.Plugin, longScheduleKey)
	}
	changed := map[string]string{}
	maps.Copy(changed, rec.Mutable)
	for key, value := range mutable {
		changed[strings.TrimPrefix(key, longPrefix)] = value
	}
	rec.Mutable = changed
	return nil
}

// currentParameters returns the parameters that a volume was made with, but with each mutable one as it is now.
func currentParameters(rec *state.Volume) map[string]string {
	if _, isChanged := rec.Mutable[ScheduleKey]; !isChanged {
		return maps.Clone(rec.Parameters)
	}
	current, key := map[string]string{}, ScheduleKey
	maps.Copy(current, rec.Parameters)
	if IsExternal(rec) {
		key = longScheduleKey
	}
	delete(current, longScheduleKey)
	if current[key] = ScheduleText(rec); current[key] == "" {
		delete(current, key)
	}
	return current
}

// hasMutable reports whether a volume has this value of a mutable parameter now.
func hasMutable(rec *state.Volume, key, value string) bool {
	wanted, err := ParseSchedule(value)
	return err == nil && (key == longScheduleKey || key == ScheduleKey && !IsExternal(rec)) && slices.Equal(wanted, ScheduleOf(rec))
}
