package volume

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/xhit/go-str2duration/v2"
)

// ParseDuration reads a duration as people type it. A day is 24 hours. Units keep their case, since 1M would be meant
// as a month.
func ParseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if number, err := strconv.ParseFloat(text, 64); err == nil && number > 0 {
		return 0, fmt.Errorf("which unit do you mean? Write %[1]vs, %[1]vm, %[1]vh, %[1]vd or %[1]vw", number)
	}
	duration, err := str2duration.ParseDuration(text)
	if err != nil || duration < 0 {
		return 0, errors.New("give a duration in s, m (minutes), h, d or w, as in 90s, 1h30m or 7d")
	}
	return duration, nil
}
