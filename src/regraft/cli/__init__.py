"""The `regraft` command. Heavy imports happen inside command bodies, so that help is instant."""
