package display

import (
	"fmt"
	"time"
)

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
