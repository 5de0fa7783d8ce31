package command

import (
	"strings"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

// ParseParameters reads the values of --param.
func ParseParameters(pairs []string) (map[string]string, error) {
	parameters := map[string]string{}
	for _, pair := range pairs {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return nil, exit.Errorf(exit.Invalid, "--param %q is not of the form KEY=VALUE", pair)
		}
		if earlier, given := parameters[key]; given && earlier != value {
			return nil, exit.Errorf(exit.Invalid, "parameter %q is given twice, as %q and as %q", key, earlier, value)
		}
		parameters[key] = value
	}
	return parameters, nil
}
